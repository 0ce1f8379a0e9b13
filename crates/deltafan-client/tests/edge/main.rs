//! The client against a scripted relay, for what a real one never does or cannot do on cue.

mod deletion;
mod relay;
mod rule;
mod state_files;
