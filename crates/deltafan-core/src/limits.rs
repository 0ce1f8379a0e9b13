//! Sizes that both ends of the edge protocol rely on.

/// No WebSocket or SSE message to an edge is larger.
pub const MAX_PART_BYTES: usize = 256 * 1024;
/// An update is refused if its keys and values, without blobs, are larger than this, packed or unpacked. It is twice
/// what a channel may keep in memory by default.
pub const MAX_UPDATE_BYTES: usize = i32::MAX as usize;
/// The center makes a blob of any value of this size or more.
pub const MIN_BLOB_BYTES: usize = 64 * 1024;
/// No flag raises the limit on a value beyond this.
pub const VALUE_CEILING_BYTES: u64 = 64 << 30;
/// No flag raises the limit on a message beyond this, because it is one row of the center's store.
pub const MAX_MESSAGE_BYTES: usize = 512 << 20;
/// No flag lets a channel keep more than this in memory, because its snapshot must fit in one update.
pub const CHANNEL_MEMORY_CEILING_BYTES: usize = 1792 << 20;
/// The default limit on one message from an edge.
pub const MAX_EDGE_MESSAGE_BYTES: usize = 16 * 1024;
/// A nack's reason is cut to this by default.
pub const MAX_REASON_BYTES: usize = 1024;
/// By default, an ack with a longer result is refused.
pub const MAX_RESULT_BYTES: usize = 1024;
/// The default limit on an edge's labels.
pub const MAX_LABELS: usize = 16;
/// The default limit on one connection's subscriptions.
pub const MAX_SUBSCRIPTIONS: usize = 64;
/// No flag raises the limit on a key beyond this, because a part must have room for one.
pub const KEY_CEILING_BYTES: usize = 32 * 1024;

/// The longest start of `text` that fits `max_bytes` and ends between characters.
pub fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
