//! What the center keeps: damage, backups, recovery, the stored format, PostgreSQL and the outbox.

mod backup;
mod damaged_files;
mod failover;
mod format;
mod moving;
mod outbox;
mod recovery;
mod restores;

use crate::fleet::Fleet;

/// One key's value at the center, or `None` if the key or its channel is not there.
async fn value(fleet: &Fleet, channel: &str, key: &str) -> Option<String> {
    let reply = fleet.api().get(&format!("/v1/channels/{channel}/keys/{key}")).await;
    (reply.status != 404).then(|| reply.expect(200).text())
}
