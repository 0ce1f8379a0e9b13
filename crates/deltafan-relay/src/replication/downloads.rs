//! Transfers that wait for blobs.
//!
//! The sender has one transfer in flight, and would not tell of a fix until the mistake had been fetched. So while it
//! fetches, the relay follows the channel again every second from what it holds, and weighs each reply against its download.

use std::time::{Duration, Instant};

use deltafan_blobs::{FetchError, Haul};
use deltafan_core::{
    ChannelName, Version,
    pack::Want,
    patience::{Choice, Patience},
};
use deltafan_link::Transfer;

use super::{Arrival, Output, RETRY_AFTER, Replication, Retry, Uplink};

/// A question that has had no reply for this long is asked again.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// It outlasts links, so that a download goes on where it stopped.
#[derive(Debug)]
pub(super) struct Download {
    pub(super) arrival: Box<Arrival>,
    wants: Vec<Want>,
    /// All of `wants` has come, and only the reply to a question is awaited.
    is_whole: bool,
    /// When the question was asked that has no reply yet.
    asked_at: Option<Instant>,
    review_at: Instant,
}

impl Replication {
    /// Takes the end of an [`Output::Download`].
    pub fn handle_downloaded(
        &mut self,
        channel: &ChannelName,
        outcome: Result<Haul, FetchError>,
        now: Instant,
    ) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        let retry = match outcome {
            Ok(haul) => {
                download.arrival.haul.values.extend(haul.values);
                download.arrival.haul.patches.extend(haul.patches);
                download.is_whole = true;
                return self.finish_unless_in_doubt(channel, now);
            }
            Err(FetchError::Unreachable(_)) => Retry::Download,
            // What has come stays on the disk, and the next transfer may want it again.
            Err(FetchError::Gone | FetchError::Disk(_)) => Retry::Follow,
            Err(FetchError::Wrong(_)) => Retry::Snapshot,
        };
        if !matches!(retry, Retry::Download) {
            self.downloads.remove(channel);
        }
        if self.uplink != Uplink::None {
            self.retries.push_back((now + RETRY_AFTER, channel.clone(), retry));
        }
    }

    /// Tries a transfer from the sender, with whatever has been fetched for the channel.
    pub(super) fn try_transfer(&mut self, transfer: Transfer) {
        let channel = transfer.channel.clone();
        let mut haul = Haul::default();
        if let Some(download) = self.downloads.get_mut(&channel) {
            let present = &mut download.arrival;
            present.patience.note_reply(pushed_bytes(&transfer));
            present.is_outdated = present.transfer != transfer;
            if !present.is_outdated {
                return self.take_reply(&channel);
            }
            haul.values.clone_from(&present.haul.values);
        }
        self.run_transfer(Box::new(Arrival {
            transfer,
            haul,
            is_outdated: false,
            patience: Patience::default(),
        }));
    }

    /// Takes a transfer that lacks these blobs.
    pub(super) fn wait_for_blobs(&mut self, mut arrival: Box<Arrival>, wants: Vec<Want>, now: Instant) {
        let channel = arrival.transfer.channel.clone();
        if let Some(download) = self.downloads.get_mut(&channel) {
            let choice = download.arrival.patience.choose(&download.wants, &wants);
            arrival.patience = download.arrival.patience;
            match choice {
                Choice::StartOver => self.outputs.push_back(Output::StopDownload(channel.clone())),
                Choice::SameDownload => {
                    arrival.haul = std::mem::take(&mut download.arrival.haul);
                    download.arrival = arrival;
                    return self.take_reply(&channel);
                }
                Choice::Finish => {
                    download.arrival.is_outdated = true;
                    return self.take_reply(&channel);
                }
            }
        }
        arrival.patience.begin(&wants);
        let download = Download { arrival, wants, is_whole: false, asked_at: None, review_at: now };
        self.downloads.insert(channel.clone(), download);
        self.download(&channel);
        self.review_later(&channel, now);
    }

    /// Ends the channel's download, unless it leads further than a transfer that has become whole without it.
    pub(super) fn drop_overtaken_download(&mut self, whole: &Transfer) {
        let Some(download) = self.downloads.get_mut(&whole.channel) else { return };
        if newest_in(&download.arrival.transfer) > newest_in(whole) {
            download.arrival.is_outdated = true;
            return self.take_reply(&whole.channel);
        }
        self.downloads.remove(&whole.channel);
        self.outputs.push_back(Output::StopDownload(whole.channel.clone()));
    }

    /// Goes on with every download on a new link, on which each channel has just been followed.
    pub(super) fn resume_downloads(&mut self, now: Instant) {
        for channel in Vec::from_iter(self.downloads.keys().cloned()) {
            self.downloads.entry(channel.clone()).and_modify(|download| download.asked_at = Some(now));
            self.download(&channel);
            self.review_later(&channel, now);
        }
    }

    pub(super) fn download(&mut self, channel: &ChannelName) {
        if let Some(download) = self.downloads.get(channel).filter(|download| !download.is_whole) {
            self.outputs.push_back(Output::Download(channel.clone(), download.wants.clone()));
        }
    }

    /// Asks whether there is something newer. A download that is whole waits for the reply no longer.
    pub(super) fn review_download(&mut self, channel: &ChannelName, now: Instant) {
        let Some(download) = self.downloads.get(channel).filter(|download| download.review_at <= now) else {
            return;
        };
        if download.is_whole {
            return self.finish(channel);
        }
        let awaits_reply = download.asked_at.is_some_and(|asked_at| now < asked_at + REPLY_TIMEOUT);
        if download.arrival.patience.may_ask() && !awaits_reply {
            self.ask_for_newest(channel, now);
        }
        self.review_later(channel, now);
    }

    fn review_later(&mut self, channel: &ChannelName, now: Instant) {
        if let Some(download) = self.downloads.get_mut(channel) {
            download.review_at = now + RETRY_AFTER;
            self.retries.push_back((download.review_at, channel.clone(), Retry::Review));
        }
    }

    fn ask_for_newest(&mut self, channel: &ChannelName, now: Instant) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        download.asked_at = Some(now);
        download.arrival.is_outdated = true;
        self.follow(channel);
    }

    fn take_reply(&mut self, channel: &ChannelName) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        download.asked_at = None;
        if download.is_whole {
            self.finish(channel);
        }
    }

    /// A relay that has asked, or has had to stop asking, first hears whether its version still stands.
    fn finish_unless_in_doubt(&mut self, channel: &ChannelName, now: Instant) {
        let Some(download) = self.downloads.get(channel) else { return };
        let has_asked = download.asked_at.is_some();
        if self.uplink == Uplink::None || (!has_asked && download.arrival.patience.may_ask()) {
            return self.finish(channel);
        }
        if !has_asked {
            self.ask_for_newest(channel, now);
        }
        self.review_later(channel, now);
    }

    fn finish(&mut self, channel: &ChannelName) {
        if let Some(download) = self.downloads.remove(channel) {
            self.run_transfer(download.arrival);
        }
    }
}

fn pushed_bytes(transfer: &Transfer) -> usize {
    let candidate_bytes = transfer.candidate.as_ref().map_or(0, |candidate| candidate.changes.size_bytes());
    transfer.changes.size_bytes() + candidate_bytes
}

fn newest_in(transfer: &Transfer) -> Version {
    let candidate = transfer.candidate.as_ref().map(|candidate| &candidate.position);
    candidate.or(transfer.stable.as_ref()).map_or(Version::ZERO, |signed| signed.position.version)
}
