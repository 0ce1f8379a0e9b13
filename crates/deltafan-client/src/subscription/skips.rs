//! Passing over a version whose change has been taken back before the application has put it to use.

use deltafan_core::Manifest;

/// Without this limit, a key that changes faster than the application can check it would never be applied.
const MOST_IN_A_ROW: u8 = 3;

/// Counts the versions that were passed over since the application last answered one.
#[derive(Debug, Default)]
pub(super) struct Skips {
    in_a_row: u8,
}

impl Skips {
    /// Whether to pass over `offered`, which would take the place of `applied`, now that `newest` is known.
    pub(super) fn passes_over(&mut self, applied: &Manifest, offered: &Manifest, newest: &Manifest) -> bool {
        let is_changed_by_offer = |key: &str| {
            let hash_in = |content: &Manifest| content.get_hashed(key).map(|(_, hash)| hash);
            hash_in(applied) != hash_in(offered)
        };
        let is_withdrawn = offered.diff(newest).iter().any(|change| is_changed_by_offer(change.key.as_str()));
        let undoes_everything = newest == applied || newest.is_empty();
        let skips = is_withdrawn && (undoes_everything || self.in_a_row < MOST_IN_A_ROW);
        if skips {
            self.in_a_row = self.in_a_row.saturating_add(1);
        }
        skips
    }

    pub(super) fn note_answer(&mut self) {
        self.in_a_row = 0;
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::Change;

    use super::*;

    fn content(a: &'static str, b: &'static str) -> Manifest {
        Manifest::from_changes([Change::put("a".parse().unwrap(), a), Change::put("b".parse().unwrap(), b)])
    }

    #[test]
    fn a_version_whose_change_the_newest_still_has_is_not_passed_over() {
        assert!(!Skips::default().passes_over(&content("1", "1"), &content("2", "1"), &content("2", "2")));
    }

    #[test]
    fn a_key_that_never_rests_is_applied_every_fourth_time_unless_it_is_rolled_back() {
        let applied = content("1", "1");
        let offered = content("2", "1");
        let mut skips = Skips::default();
        let passed_over = [(); 4].map(|()| skips.passes_over(&applied, &offered, &content("3", "1")));
        assert_eq!(passed_over, [true, true, true, false]);
        assert!(skips.passes_over(&applied, &offered, &applied));
        assert!(skips.passes_over(&applied, &offered, &Manifest::default()));
        skips.note_answer();
        assert!(skips.passes_over(&applied, &offered, &content("3", "1")));
    }
}
