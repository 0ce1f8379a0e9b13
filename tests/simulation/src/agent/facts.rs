//! What the agent's world writes down. It is plain data, so that the checks need nothing of the product.

use std::collections::BTreeMap;

/// Names and their values. Every value that is published is a number that no other publish has used, except in a rollback.
pub(crate) type Files = BTreeMap<&'static str, u32>;

/// One version of one layer. Layer 0 is the base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LayerVersion {
    pub(crate) layer: usize,
    pub(crate) version: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) at_ms: u64,
    pub(crate) fact: Fact,
}

/// The agent's flags under one seed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Setup {
    pub(crate) layers: usize,
    pub(crate) has_check: bool,
    /// Without `--reload`, the service reads the directory whenever it likes.
    pub(crate) has_reload: bool,
    pub(crate) has_health: bool,
    pub(crate) health_for_ms: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Fact {
    /// The first fact of every journal.
    Began(Setup),
    Published {
        of: LayerVersion,
        files: Files,
        /// The version that it restores, if it is a rollback. It undoes all the versions in between.
        restores: Option<u32>,
    },

    // The client.
    /// The edge knows this version's content, though it may still be downloading its large values.
    Heard(LayerVersion),
    Offered {
        of: LayerVersion,
        is_fallback: bool,
    },
    /// The client has passed a version over, because a newer one withdraws it.
    Skipped(LayerVersion),
    /// The local copy now has this version, or none if it is 0.
    Saved(LayerVersion),
    /// `in_service` is what the service is running at that moment.
    Acked {
        of: LayerVersion,
        in_service: Files,
    },
    Nacked {
        of: LayerVersion,
        reason: String,
    },
    TookBack(LayerVersion),

    // The agent's process.
    Started {
        directory: Files,
    },
    Crashed,
    Exited {
        reason: String,
    },
    /// The agent has nothing more to do for now.
    Idle {
        directory: Files,
    },

    // The disk.
    /// The agent begins to rename these files into the directory.
    Switching {
        files: Files,
    },
    /// The directory has come to hold these files, at the end of a switch or of an undo.
    Holds {
        files: Files,
    },
    Undid,
    /// A final switch was cut short, and has now been finished.
    Finished,
    DiskFailed {
        during: &'static str,
    },

    // The service.
    Checked {
        files: Files,
        passed: bool,
    },
    /// `--reload` has given the service these files.
    Reloaded {
        files: Files,
        passed: bool,
    },
    HealthRan {
        passed: bool,
    },

    // The end of the run.
    /// No fault happens after this.
    Calm,
    /// The agent has had time to answer all that was published. A flawless version of each layer follows.
    Rested {
        directory: Files,
    },
    Ended,
}

impl Fact {
    /// The name under which the program counts this kind of fact, if it shows that the seeds reach something.
    pub(crate) fn landmark(&self) -> Option<&'static str> {
        Some(match self {
            Self::Published { restores: Some(_), .. } => "agent: rolled back",
            Self::Offered { is_fallback: true, .. } => "agent: fell back",
            Self::Skipped(_) => "agent: skipped a withdrawn version",
            Self::Acked { of, .. } if of.layer > 0 => "agent: acked an overlay",
            Self::Nacked { reason, .. } if reason.starts_with("unknown:") => "agent: gave up a reload",
            Self::TookBack(_) => "agent: took an ack back",
            Self::Crashed => "agent: crashed",
            Self::Undid => "agent: undid a switch",
            Self::Finished => "agent: finished a final switch",
            Self::DiskFailed { .. } => "agent: disk failed",
            Self::Checked { passed: false, .. } => "agent: check failed",
            Self::Reloaded { passed: false, .. } => "agent: reload failed",
            Self::HealthRan { passed: false } => "agent: health failed",
            _ => return None,
        })
    }
}
