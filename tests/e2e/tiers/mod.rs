//! Relays below relays.

mod delivery;
mod failover;
mod limits;
mod siblings;
mod trust;

use serde_json::Value;

use crate::fleet::{Fleet, WebSocket};

/// Skips to the next error with this code.
async fn error(socket: &mut WebSocket, code: &str) -> Value {
    loop {
        let error = socket.next_of("error").await;
        if error["code"] == code {
            return error;
        }
    }
}

/// Makes a relay's token, and returns its file.
async fn relay_token(fleet: &Fleet, file: &str, patterns: &[&str]) -> String {
    let flags: Vec<_> = patterns.iter().flat_map(|pattern| ["--channel", pattern]).collect();
    fleet.file(file, fleet.token(&[&["--role", "relay"], &flags[..]].concat()).await)
}

fn id_of(token: &str) -> String {
    deltafan_server::token::Claims::unverified(token.trim()).unwrap().id
}
