//! What one client listens to and what it has, and the answers that follow: a state machine without I/O.
//!
//! A client has received a version once it has each item that it listens to as that version has it. So a version
//! that changes none of those is answered without a word to the client.

use std::{sync::Arc, time::Instant};

use deltafan_core::{ChannelName, Key, Position, Version, protocol::Answer};
use deltafan_server::HttpError;

use crate::{view::View, who::Who};

/// What a client can listen to: one key of a channel, or all of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Item {
    pub(crate) channel: ChannelName,
    pub(crate) key: Option<Key>,
}

/// Whether a client has an item, with the value that the item has in its edge's view.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Receipt {
    Lacks,
    /// It was sent the item, and may yet confirm that.
    Sent,
    Has,
    /// The protocol cannot carry it, for this reason.
    Unfit(Arc<str>),
}

/// An item that a client lacks.
pub(crate) struct Lacking<'a> {
    pub(crate) item: &'a Item,
    /// The item has changed since the listener last looked.
    pub(crate) is_new: bool,
}

/// What an edge needs the relay to do.
#[derive(Debug)]
pub enum Step {
    /// Connect as this subscriber, in place of any earlier one.
    Join(Who),
    /// Subscribe from nothing.
    Follow(ChannelName),
    Leave(ChannelName),
    Answer(ChannelName, Answer),
    /// Disconnect for good.
    Part,
}

/// The edge's record of one item that its client listens to.
#[derive(Debug)]
struct Watch {
    key: Option<Key>,
    receipt: Receipt,
    /// How many of the client's polls and connections listen to the item.
    listeners: u32,
    /// The number of the delivery that last changed the item, or 0 if none has since its first view.
    changed_in: u64,
    /// Once it has no listener, the watch lasts until this time.
    until: Instant,
}

/// One channel that the edge follows.
#[derive(Debug)]
struct Followed {
    channel: ChannelName,
    /// `None` until the relay has replied.
    view: Option<Result<View, Box<HttpError>>>,
    /// These are sorted by key.
    watches: Vec<Watch>,
    /// The relay has been given a [`Step::Follow`].
    is_asked_for: bool,
    // The present view gets at most one ack and one nack.
    is_acked: bool,
    is_nacked: bool,
}

impl Followed {
    fn find(&self, key: &Option<Key>) -> Result<usize, usize> {
        self.watches.binary_search_by(|watch| watch.key.cmp(key))
    }

    fn view(&self) -> Option<&View> {
        self.view.as_ref()?.as_ref().ok()
    }

    fn has_all(&self) -> bool {
        self.watches.iter().all(|watch| watch.receipt == Receipt::Has)
    }

    /// Replaces the view. The client now lacks every item that differs between the two.
    fn set_view(&mut self, view: Option<Result<View, Box<HttpError>>>, delivery: u64) {
        let old = std::mem::replace(&mut self.view, view);
        for watch in &mut self.watches {
            if !matches!((&old, &self.view), (Some(Ok(old)), Some(Ok(new))) if agree(old, new, &watch.key)) {
                watch.receipt = Receipt::Lacks;
                // A first view is no change to push. The request that asked for the channel tells the client of it.
                watch.changed_in = if old.is_some() { delivery } else { 0 };
            }
        }
        self.is_acked = false;
        self.is_nacked = false;
    }

    fn ask_again(&mut self) {
        self.set_view(None, 0);
        self.is_asked_for = false;
    }

    /// The answer that is due for the present view, if one is.
    fn take_answer(&mut self) -> Option<Answer> {
        let version = self.view()?.position.version;
        if version == Version::ZERO {
            return None;
        }
        let unfit = self.watches.iter().find_map(|watch| match &watch.receipt {
            Receipt::Unfit(reason) => Some(reason),
            _ => None,
        });
        if let Some(reason) = unfit {
            if self.is_nacked {
                return None;
            }
            self.is_nacked = true;
            return Some(Answer::Nack { version, reason: reason.to_string() });
        }
        if self.is_acked || !self.has_all() {
            return None;
        }
        self.is_acked = true;
        Some(Answer::ack(version))
    }
}

/// Whether two views have the same value for `key`, or without a key the same content.
fn agree(one: &View, other: &View, key: &Option<Key>) -> bool {
    let hash = |view: &View| match key {
        Some(key) => view.content.as_ref()?.get_hashed(key.as_str()).map(|(_, hash)| *hash.as_bytes()),
        None => Some(*view.content.as_ref()?.digest().as_bytes()),
    };
    one.position == other.position || hash(one) == hash(other)
}

#[derive(Debug, Default)]
pub(crate) struct Watches {
    followed: Vec<Followed>,
    /// How many views the relay has delivered, on all channels together.
    deliveries: u64,
}

impl Watches {
    pub(crate) fn len(&self) -> usize {
        self.followed.iter().map(|followed| followed.watches.len()).sum()
    }

    pub(crate) fn channels(&self) -> usize {
        self.followed.len()
    }

    fn of(&self, channel: &ChannelName) -> Option<&Followed> {
        self.followed.iter().find(|followed| followed.channel == *channel)
    }

    fn of_mut(&mut self, channel: &ChannelName) -> Option<&mut Followed> {
        self.followed.iter_mut().find(|followed| followed.channel == *channel)
    }

    fn watch_mut(&mut self, item: &Item) -> Option<&mut Watch> {
        let followed = self.of_mut(&item.channel)?;
        followed.find(&item.key).ok().map(|place| &mut followed.watches[place])
    }

    pub(crate) fn follows(&self, channel: &ChannelName) -> bool {
        self.of(channel).is_some()
    }

    /// Adds a listener to an item.
    pub(crate) fn add(&mut self, item: &Item, now: Instant) {
        let place = self.followed.iter().position(|own| own.channel == item.channel).unwrap_or_else(|| {
            self.followed.reserve_exact(1);
            self.followed.push(Followed {
                channel: item.channel.clone(),
                view: None,
                watches: Vec::with_capacity(1),
                is_asked_for: false,
                is_acked: false,
                is_nacked: false,
            });
            self.followed.len() - 1
        });
        let followed = &mut self.followed[place];
        let place = followed.find(&item.key).unwrap_or_else(|place| {
            let watch = Watch {
                key: item.key.clone(),
                receipt: Receipt::Lacks,
                listeners: 0,
                changed_in: 0,
                until: now,
            };
            followed.watches.insert(place, watch);
            place
        });
        followed.watches[place].listeners += 1;
    }

    /// Takes a listener from an item. If that was the last, the watch lasts `until` that time.
    pub(crate) fn remove(&mut self, item: &Item, until: Instant) {
        if let Some(watch) = self.watch_mut(item) {
            watch.listeners -= 1;
            watch.until = until;
        }
    }

    pub(crate) fn stop_lingering(&mut self, item: &Item, now: Instant) {
        if let Some(watch) = self.watch_mut(item) {
            watch.until = now;
        }
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        for followed in &mut self.followed {
            followed.watches.retain(|watch| watch.listeners > 0 || watch.until > now);
        }
    }

    /// Asks again for a channel that the relay has refused.
    pub(crate) fn retry(&mut self, channel: &ChannelName) {
        if let Some(followed) = self.of_mut(channel)
            && matches!(followed.view, Some(Err(_)))
        {
            followed.ask_again();
        }
    }

    /// Starts over, as a new subscriber must.
    pub(super) fn ask_again(&mut self) {
        for followed in &mut self.followed {
            followed.ask_again();
        }
    }

    pub(crate) fn view(&self, channel: &ChannelName) -> Option<Result<View, HttpError>> {
        Some(self.of(channel)?.view.clone()?.map_err(|refusal| *refusal))
    }

    fn watch(&self, item: &Item) -> Option<&Watch> {
        let followed = self.of(&item.channel)?;
        Some(&followed.watches[followed.find(&item.key).ok()?])
    }

    pub(crate) fn receipt(&self, item: &Item) -> Option<&Receipt> {
        self.watch(item).map(|watch| &watch.receipt)
    }

    /// Those of `items` that the client lacks. `seen` is the last delivery that the caller has looked at, and is
    /// moved on to the newest.
    pub(crate) fn lacking<'a>(&self, items: &'a [Item], seen: &mut u64) -> Vec<Lacking<'a>> {
        let seen = std::mem::replace(seen, self.deliveries);
        let mut lacking = Vec::new();
        for item in items {
            if let Some(watch) = self.watch(item).filter(|watch| watch.receipt == Receipt::Lacks) {
                lacking.push(Lacking { item, is_new: watch.changed_in > seen });
            }
        }
        lacking
    }

    /// Takes the relay's view of a channel, or its refusal. Returns whether the client now lacks anything of it.
    pub(super) fn deliver(&mut self, channel: &ChannelName, view: Result<View, HttpError>) -> bool {
        self.deliveries += 1;
        let delivery = self.deliveries;
        let Some(followed) = self.of_mut(channel).filter(|followed| followed.is_asked_for) else {
            return false;
        };
        followed.set_view(Some(view.map_err(Box::new)), delivery);
        !followed.has_all()
    }

    /// Notes whether the client has the item's value in `view`. It is ignored if the item has changed since.
    pub(crate) fn note(&mut self, item: &Item, view: &View, receipt: Receipt) {
        let own = self.of(&item.channel).and_then(Followed::view);
        let holds = own.is_some_and(|own| agree(own, view, &item.key));
        if let Some(watch) = self.watch_mut(item).filter(|_| holds) {
            watch.receipt = receipt;
        }
    }

    /// The position of which the client has all that it listens to.
    pub(super) fn position(&self, channel: &ChannelName) -> Option<Position> {
        Some(self.of(channel).filter(|followed| followed.has_all())?.view()?.position)
    }

    /// Adds what is due to `steps`.
    pub(super) fn advance(&mut self, steps: &mut Vec<Step>) {
        self.followed.retain_mut(|followed| {
            let channel = || followed.channel.clone();
            if followed.watches.is_empty() {
                steps.push(Step::Leave(channel()));
                return false;
            }
            if !followed.is_asked_for {
                steps.push(Step::Follow(channel()));
                followed.is_asked_for = true;
            }
            if let Some(answer) = followed.take_answer() {
                steps.push(Step::Answer(followed.channel.clone(), answer));
            }
            true
        });
    }

    /// Whether [`Self::advance`] may have a step.
    pub(crate) fn is_due(&self) -> bool {
        let is_unfit = |watch: &Watch| matches!(watch.receipt, Receipt::Unfit(_));
        self.followed.iter().any(|followed| {
            let is_published = followed.view().is_some_and(|view| view.position.version != Version::ZERO);
            let may_answer = (!followed.is_acked && followed.has_all())
                || (!followed.is_nacked && followed.watches.iter().any(is_unfit));
            followed.watches.is_empty() || !followed.is_asked_for || (is_published && may_answer)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;
    use deltafan_core::{Change, Manifest};

    use super::*;
    use crate::refusal::unavailable;

    /// An item of the tests' one channel. The empty key stands for the whole channel.
    fn item(key: &str) -> Item {
        Item { channel: "c".parse().unwrap(), key: key.parse().ok() }
    }

    /// A version whose keys `a` and `b` have these values.
    fn view(version: u32, values: [&'static str; 2]) -> View {
        let change =
            |(key, value): (&str, _)| Change { key: key.parse().unwrap(), value: Some(Bytes::from(value)) };
        let content = Manifest::from_changes(["a", "b"].into_iter().zip(values).map(change));
        View {
            position: Position { version: version.into(), digest: content.digest() },
            content: Some(content),
        }
    }

    fn steps(watches: &mut Watches) -> String {
        let is_due = watches.is_due();
        let mut steps = Vec::new();
        watches.advance(&mut steps);
        assert_eq!(is_due, !steps.is_empty());
        let describe = |step: &Step| match step {
            Step::Answer(_, Answer::Nack { version, reason }) => format!("nack {version} {reason}"),
            Step::Answer(_, answer) => format!("ack {}", answer.version()),
            Step::Follow(_) => "follow".into(),
            Step::Leave(_) => "leave".into(),
            other => format!("{other:?}"),
        };
        steps.iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// A client that has these keys of version 1.
    fn listening(keys: &[&str], now: Instant) -> Watches {
        let mut watches = Watches::default();
        let first = view(1, ["1", "1"]);
        for key in keys {
            watches.add(&item(key), now);
        }
        assert_eq!(steps(&mut watches), "follow");
        assert!(deliver(&mut watches, &first));
        for key in keys {
            assert_eq!(steps(&mut watches), "");
            watches.note(&item(key), &first, Receipt::Has);
        }
        assert_eq!(steps(&mut watches), "ack 1");
        watches
    }

    fn deliver(watches: &mut Watches, view: &View) -> bool {
        watches.deliver(&item("").channel, Ok(view.clone()))
    }

    #[test]
    fn a_probe_and_a_change_of_another_key_are_acked_without_the_client() {
        let mut watches = listening(&["a"], Instant::now());
        for (view, expected) in [(view(1, ["1", "1"]), "ack 1"), (view(2, ["1", "2"]), "ack 2")] {
            assert!(!deliver(&mut watches, &view));
            assert_eq!(steps(&mut watches), expected);
        }
        assert!(deliver(&mut listening(&[""], Instant::now()), &view(2, ["1", "2"])));
    }

    #[test]
    fn word_of_an_overtaken_value_acks_nothing_and_nor_does_a_return_to_the_old_one() {
        let mut watches = listening(&["a", "b"], Instant::now());
        let second = view(2, ["2", "1"]);
        let third = view(3, ["1", "1"]);
        assert!(deliver(&mut watches, &second) && deliver(&mut watches, &third));
        watches.note(&item("a"), &second, Receipt::Has);
        assert_eq!(steps(&mut watches), "");
        assert_eq!(watches.position(&item("").channel), None);
        watches.note(&item("a"), &third, Receipt::Has);
        assert_eq!(steps(&mut watches), "ack 3");
    }

    #[test]
    fn each_version_with_an_unfit_value_is_rejected_once() {
        let mut watches = listening(&["a", "b"], Instant::now());
        deliver(&mut watches, &view(2, ["2", "1"]));
        watches.note(&item("a"), &view(2, ["2", "1"]), Receipt::Unfit("binary".into()));
        assert_eq!([steps(&mut watches), steps(&mut watches)], ["nack 2 binary", ""]);
        deliver(&mut watches, &view(3, ["2", "3"]));
        assert_eq!(steps(&mut watches), "nack 3 binary");
    }

    #[test]
    fn a_client_that_goes_without_the_change_leaves_without_an_ack() {
        let now = Instant::now();
        let later = now + Duration::from_secs(15);
        let mut watches = listening(&["a"], now);
        deliver(&mut watches, &view(2, ["2", "1"]));
        watches.remove(&item("a"), later);
        watches.expire(now);
        assert_eq!(steps(&mut watches), "");
        watches.expire(later);
        assert_eq!(steps(&mut watches), "leave");
        assert_eq!(watches.channels(), 0);
    }

    #[test]
    fn a_refused_channel_is_asked_for_again_and_must_be_received_again() {
        let mut watches = listening(&["a"], Instant::now());
        let channel = item("").channel;
        watches.retry(&channel);
        assert_eq!(steps(&mut watches), "");
        assert!(watches.deliver(&channel, Err(unavailable("full"))));
        watches.retry(&channel);
        assert_eq!(steps(&mut watches), "follow");
        assert!(deliver(&mut watches, &view(1, ["1", "1"])));
    }
}
