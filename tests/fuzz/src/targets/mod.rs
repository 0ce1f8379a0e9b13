//! One module a target. Each has `seeds`, which are valid inputs, and `run`, which panics on a
//! finding and otherwise tells whether the product took the whole input as valid.

pub mod blocks;
pub mod from_edge;
pub mod link_down;
pub mod link_up;
pub mod packs;
pub mod relay_cache;
pub mod state_files;
pub mod stored_rows;
pub mod to_edge;
pub mod update_parts;
pub mod websocket_frames;

#[cfg(test)]
mod tests {
    /// A seed that the product no longer takes would leave the fuzzer at the parser's door.
    macro_rules! takes_its_seeds {
        ($($target:ident),*) => {$(
            mod $target {
                use crate::targets::$target::{run, seeds};

                #[test]
                fn every_seed_is_valid() {
                    let outcomes: Vec<bool> = seeds().iter().map(|seed| run(seed)).collect();
                    assert!(!outcomes.is_empty() && !outcomes.contains(&false), "{outcomes:?}");
                }
            }
        )*};
    }

    takes_its_seeds!(from_edge, link_down, link_up, relay_cache, state_files, stored_rows);
    takes_its_seeds!(blocks, packs, to_edge, update_parts, websocket_frames);
}
