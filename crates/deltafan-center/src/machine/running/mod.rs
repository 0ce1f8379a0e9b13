//! What the machine exchanges with the shell that runs it: time, settings, jobs and outputs.

pub(super) mod job;
pub(super) mod load;
pub(super) mod outbox;
pub(super) mod output;
pub(super) mod serials;
pub(super) mod settings;
pub(super) mod time;
pub(super) mod work;
