//! What the fuzz targets do with an input, and the valid inputs that they start from.
//!
//! It drives the product's own parsers and state machines, and opens no socket.

mod center;
mod input;
mod recording;
mod relay;
mod scene;
pub mod targets;

use std::{fs, path::Path};

/// Puts a target's valid inputs where cargo-fuzz looks for its corpus.
pub fn write_seeds(target: &str, seeds: &[Vec<u8>]) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("the corpus is writable");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus is writable");
    }
}

/// The whole program of one module of [`targets`].
#[macro_export]
macro_rules! program {
    ($target:ident) => {
        const RUN: fn(&[u8]) -> bool = $crate::targets::$target::run;
        const SEEDS: fn() -> Vec<Vec<u8>> = $crate::targets::$target::seeds;

        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds(stringify!($target), &SEEDS()), |input: &[u8]| {
            RUN(input);
        });

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            let _ = (RUN, SEEDS);
            Err("run this through cargo-fuzz; see tests/fuzz/README.md")
        }
    };
}
