//! A worker's own copies of the busiest metrics.

use deltafan_core::protocol::Answer;
use prometheus::local::LocalIntCounter;

use crate::{metrics::Metrics, wire::Feedback};

/// These are added to the relay's metrics once a turn, so that the workers do not contend for them.
pub(super) struct Counters {
    pub(super) updates_sent: LocalIntCounter,
    pub(super) sent_bytes: LocalIntCounter,
    acks: LocalIntCounter,
    nacks: LocalIntCounter,
}

impl Counters {
    pub(super) fn new(metrics: &Metrics) -> Self {
        Self {
            updates_sent: metrics.updates_sent.local(),
            sent_bytes: metrics.sent_bytes.local(),
            acks: metrics.acks.local(),
            nacks: metrics.nacks.local(),
        }
    }

    pub(super) fn count_feedback(&self, feedback: &Feedback) {
        if let Feedback::Answer(answer) = feedback {
            self.count_answer(answer);
        }
    }

    pub(super) fn count_answer(&self, answer: &Answer) {
        match answer {
            Answer::Ack { .. } => self.acks.inc(),
            Answer::Nack { .. } => self.nacks.inc(),
            _ => {}
        }
    }

    pub(super) fn flush(&self) {
        self.updates_sent.flush();
        self.sent_bytes.flush();
        self.acks.flush();
        self.nacks.flush();
    }
}
