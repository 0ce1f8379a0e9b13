//! Sizes that both ends of the edge protocol rely on.

/// No WebSocket or SSE message to an edge is larger.
pub const MAX_PART_BYTES: usize = 256 * 1024;
/// An update is refused if it comes, or unpacks, to more. That is a channel of the default largest size, twice over.
pub const MAX_UPDATE_BYTES: usize = i32::MAX as usize;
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
