//! Transfers that wait for blobs.
//!
//! The sender has only one transfer in flight. If a huge value was published by mistake, the relay would not hear of
//! the fix until it had fetched the mistake. So while the relay fetches, it follows the channel again every second from
//! what it holds. It then decides, for each transfer that it gets in reply, whether to finish its download or start
//! over.

use std::time::{Duration, Instant};

use deltafan_blobs::{FetchError, FetchedBlobs};
use deltafan_core::{
    ChannelName, Version,
    pack::Want,
    patience::{Choice, Patience},
};
use deltafan_link::Transfer;

use super::{Output, RETRY_AFTER, Replication, Retry, Uplink, job::Arrival};

/// If a follow has had no reply for this long, the relay sends another.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// The blobs that are being fetched for a transfer. It outlasts links, so that a download goes on where it stopped.
#[derive(Debug)]
pub(super) struct Download {
    pub(super) arrival: Box<Arrival>,
    wants: Vec<Want>,
    /// Whether all of `wants` has come, so that the relay waits only to hear whether there is a newer version.
    is_whole: bool,
    /// When the relay last asked for a newer version, if it has had no reply yet.
    asked_at: Option<Instant>,
    review_at: Instant,
}

impl Replication {
    /// Takes the end of an [`Output::Download`].
    pub fn handle_downloaded(
        &mut self,
        channel: &ChannelName,
        result: Result<FetchedBlobs, FetchError>,
        now: Instant,
    ) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        let retry = match result {
            Ok(fetched_blobs) => {
                download.arrival.fetched_blobs.values.extend(fetched_blobs.values);
                download.arrival.fetched_blobs.patches.extend(fetched_blobs.patches);
                download.is_whole = true;
                return self.finish_unless_in_doubt(channel, now);
            }
            Err(FetchError::Unreachable(_)) => Retry::Download,
            // What has come stays on the disk, and the next transfer may want it again.
            Err(FetchError::Gone | FetchError::Disk(_)) => Retry::Follow,
            Err(FetchError::Wrong(_)) => Retry::AskForSnapshot,
        };
        if !matches!(retry, Retry::Download) {
            self.downloads.remove(channel);
        }
        if self.uplink != Uplink::None {
            self.retry_later(channel.clone(), retry, now);
        }
    }

    /// Tries a transfer from the sender, with whatever has been fetched for the channel.
    pub(super) fn try_transfer(&mut self, transfer: Transfer) {
        let channel = transfer.channel.clone();
        let mut fetched_blobs = FetchedBlobs::default();
        if let Some(download) = self.downloads.get_mut(&channel) {
            let arrival = &mut download.arrival;
            arrival.patience.note_reply(pushed_bytes(&transfer));
            arrival.is_outdated = arrival.transfer != transfer;
            if !arrival.is_outdated {
                return self.take_reply(&channel);
            }
            fetched_blobs.values.clone_from(&arrival.fetched_blobs.values);
        }
        self.run_transfer(Box::new(Arrival {
            transfer,
            fetched_blobs,
            is_outdated: false,
            patience: Patience::default(),
        }));
    }

    /// Takes a transfer that lacks these blobs. If a download is under way, the relay either finishes it or starts
    /// over.
    pub(super) fn wait_for_blobs(&mut self, mut arrival: Box<Arrival>, wants: Vec<Want>, now: Instant) {
        let channel = arrival.transfer.channel.clone();
        if let Some(download) = self.downloads.get_mut(&channel) {
            let choice = download.arrival.patience.choose(&download.wants, &wants);
            arrival.patience = download.arrival.patience;
            match choice {
                Choice::StartOver => self.outputs.push_back(Output::StopDownload(channel.clone())),
                Choice::SameDownload => {
                    arrival.fetched_blobs = std::mem::take(&mut download.arrival.fetched_blobs);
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

    /// Takes note of a transfer that needed no download. The channel's download ends, unless it is for a newer version.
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
            if let Some(download) = self.downloads.get_mut(&channel) {
                download.asked_at = Some(now);
            }
            self.download(&channel);
            self.review_later(&channel, now);
        }
    }

    pub(super) fn download(&mut self, channel: &ChannelName) {
        if let Some(download) = self.downloads.get(channel).filter(|download| !download.is_whole) {
            self.outputs.push_back(Output::Download(channel.clone(), download.wants.clone()));
        }
    }

    /// Asks the sender whether there is a newer version. If the download is whole, the relay stops waiting for a reply
    /// and takes its transfer.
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
            self.retry_later(channel.clone(), Retry::ReviewDownload, now);
        }
    }

    fn ask_for_newest(&mut self, channel: &ChannelName, now: Instant) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        download.asked_at = Some(now);
        download.arrival.is_outdated = true;
        self.follow(channel);
    }

    /// Notes that the sender has replied, and that the reply leaves the present download in place.
    fn take_reply(&mut self, channel: &ChannelName) {
        let Some(download) = self.downloads.get_mut(channel) else { return };
        download.asked_at = None;
        if download.is_whole {
            self.finish(channel);
        }
    }

    /// Takes the transfer of a whole download. The relay first waits to hear whether there is a newer version if it
    /// has just asked, or if it had to stop asking during the download.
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
