//! The command line, as a person or a script uses it.

mod channels;
mod connecting;
mod dev;
mod lost_answers;
mod manual;
mod messages;
mod narrowed_waits;
mod publishing;
mod push;
mod reports;
mod results;
mod rollbacks;
mod terminal;
mod tokens;
