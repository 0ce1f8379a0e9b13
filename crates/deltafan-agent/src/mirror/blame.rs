//! The order in which to try the layers' updates, so that a failure falls on the channel that caused it.

/// What there is to choose from. Layers are named by their places.
pub(super) struct Offers<'a> {
    pub(super) pending: &'a [usize],
    /// An update that was rejected may have lacked only one that has come since.
    pub(super) rejected: &'a [usize],
    /// Layer 0 has nothing applied, and the others cannot do without it.
    pub(super) needs_base: bool,
    /// The directory holds something other than what is applied, so that is worth putting there.
    pub(super) is_outdated: bool,
}

impl Offers<'_> {
    /// Sets of layers whose updates to try together, best first: all, all but one, and each alone. The first that
    /// passes is applied, and the rest are then chosen from again. So an update is blamed only for failing alone.
    pub(super) fn choices(&self) -> Vec<Vec<usize>> {
        let pending = self.pending;
        let all_but_one =
            pending.iter().rev().map(|left| pending.iter().copied().filter(|it| it != left).collect());
        let alone = pending.iter().map(|place| vec![*place]);
        let with_rejected = (!pending.is_empty()).then(|| [pending, self.rejected].concat());
        let mut choices = Vec::<Vec<_>>::new();
        for choice in [pending.to_vec()]
            .into_iter()
            .chain(all_but_one)
            .chain(alone)
            .chain(with_rejected)
            .chain([Vec::new()])
        {
            let is_possible = if self.needs_base {
                choice.contains(&0) && pending.contains(&0)
            } else {
                self.is_outdated || !choice.is_empty()
            };
            if is_possible && !choices.contains(&choice) {
                choices.push(choice);
            }
        }
        choices
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_is_tried_first_and_each_update_alone_before_it_is_blamed() {
        let plain = Offers { pending: &[1], rejected: &[], needs_base: false, is_outdated: false };
        let spell = |offers: Offers| format!("{:?}", offers.choices()).replace(", ", "");
        assert_eq!(spell(Offers { ..plain }), "[[1]]");
        assert_eq!(spell(Offers { pending: &[], rejected: &[2], ..plain }), "[]");
        assert_eq!(spell(Offers { rejected: &[2], ..plain }), "[[1][12]]");
        assert_eq!(spell(Offers { is_outdated: true, ..plain }), "[[1][]]");
        assert_eq!(spell(Offers { pending: &[0, 1, 2], ..plain }), "[[012][01][02][12][0][1][2]]");
        assert_eq!(
            spell(Offers { pending: &[0, 1, 2], needs_base: true, is_outdated: true, ..plain }),
            "[[012][01][02][0]]"
        );
        assert_eq!(spell(Offers { rejected: &[0], needs_base: true, is_outdated: true, ..plain }), "[]");
    }
}
