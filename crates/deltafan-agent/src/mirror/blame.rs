//! The order in which to try the layers' offers, so that a failure falls on the channel that caused it.

use super::stack::LayerId;

/// What there is to choose from.
#[derive(Clone, Default)]
pub(super) struct Candidates {
    pub(super) pending: Vec<LayerId>,
    /// The pending offers that replace a version which was rolled back. They go first, each alone, because their files stay
    /// even if they fail, and so would those of any offer that came along.
    pub(super) rollbacks: Vec<LayerId>,
    /// An offer that was rejected may only have lacked another that has come since.
    pub(super) rejected: Vec<LayerId>,
    /// The base has nothing applied, and no overlay can be tried without it.
    pub(super) needs_base: bool,
    /// The directory holds something other than the applied versions, so even those alone are worth installing.
    pub(super) is_outdated: bool,
}

impl Candidates {
    /// The sets of layers whose offers to try together, best first. The first set that works is applied, and the mirror
    /// then chooses again from the rest. So an offer is blamed only if it fails alone.
    pub(super) fn choices(&self) -> Vec<Vec<LayerId>> {
        let pending = &self.pending;
        let mut ideas: Vec<_> = self.rollbacks.iter().map(|layer| vec![*layer]).collect();
        ideas.push(pending.clone());
        for left_out in pending.iter().rev() {
            ideas.push(pending.iter().copied().filter(|layer| layer != left_out).collect());
        }
        for alone in pending {
            ideas.push(vec![*alone]);
        }
        if !pending.is_empty() {
            ideas.push(pending.iter().chain(&self.rejected).copied().collect());
        }
        ideas.push(Vec::new());

        let mut choices = Vec::new();
        for idea in ideas {
            if self.is_possible(&idea) && !choices.contains(&idea) {
                choices.push(idea);
            }
        }
        choices
    }

    fn is_possible(&self, choice: &[LayerId]) -> bool {
        if self.needs_base {
            choice.contains(&LayerId::BASE) && self.pending.contains(&LayerId::BASE)
        } else {
            self.is_outdated || !choice.is_empty()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layers(places: &[usize]) -> Vec<LayerId> {
        places.iter().copied().map(LayerId).collect()
    }

    /// Each choice as the digits of its layers.
    fn choices(candidates: Candidates) -> Vec<String> {
        let spell = |choice: &Vec<LayerId>| choice.iter().map(|layer| layer.0.to_string()).collect();
        candidates.choices().iter().map(spell).collect()
    }

    #[test]
    fn the_most_is_tried_first_and_each_update_alone_before_it_is_blamed() {
        let one = Candidates { pending: layers(&[1]), ..Candidates::default() };
        assert_eq!(choices(one.clone()), ["1"]);
        assert_eq!(choices(Candidates { rejected: layers(&[2]), ..one.clone() }), ["1", "12"]);
        assert_eq!(choices(Candidates { is_outdated: true, ..one.clone() }), ["1", ""]);
        assert!(choices(Candidates { rejected: layers(&[2]), ..Candidates::default() }).is_empty());

        let three = Candidates { pending: layers(&[0, 1, 2]), ..Candidates::default() };
        assert_eq!(choices(three.clone()), ["012", "01", "02", "12", "0", "1", "2"]);
        assert_eq!(
            choices(Candidates { needs_base: true, is_outdated: true, ..three }),
            ["012", "01", "02", "0"]
        );
        let without_base = Candidates { rejected: layers(&[0]), needs_base: true, is_outdated: true, ..one };
        assert!(choices(without_base).is_empty());
    }
}
