//! The shared parts of the servers, through their public interface.

mod files;
mod serving;
mod settings;
mod tokens;
