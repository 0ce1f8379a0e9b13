//! The shape of inputs, chosen so that a small mutation often leaves one valid.

/// Ends a frame, which can thus grow or shrink with no length to mend. Neither MessagePack nor
/// UTF-8 uses this byte.
const SEPARATOR: &[u8] = &[0xc1; 4];

pub(crate) fn frames(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let bytes = rest?;
        // The last bytes of a run, since the frame itself may end in the separator's byte.
        let is_end =
            |at: &usize| bytes[*at..].starts_with(SEPARATOR) && !bytes[*at + 1..].starts_with(SEPARATOR);
        let end = (0..bytes.len()).find(|at| bytes[*at] == SEPARATOR[0] && is_end(at));
        rest = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

pub(crate) fn join(frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    Vec::from_iter(frames).join(SEPARATOR)
}

/// Takes a field with a one-byte length off the front of `bytes`.
pub(crate) fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = *bytes.split_off_first()?;
    bytes.split_off(..usize::from(length))
}

pub(crate) fn field(bytes: &[u8]) -> Vec<u8> {
    [&[u8::try_from(bytes.len()).expect("a short field")], bytes].concat()
}

/// The same MessagePack with its small integers in eight bytes, where one mutation makes them huge.
pub(crate) fn widened(mut packed: &[u8]) -> Vec<u8> {
    let mut wide = Vec::new();
    while let Some(&marker) = packed.first() {
        let token_bytes = match marker {
            0xa0..=0xbf => 1 + usize::from(marker & 0x1f),
            0xc4 | 0xd9 => 2 + usize::from(packed[1]),
            0xc5 | 0xda => 3 + usize::from(u16::from_be_bytes([packed[1], packed[2]])),
            0xcc | 0xd0 => 2,
            0xcd | 0xd1 | 0xdc | 0xde => 3,
            0xca | 0xce | 0xd2 => 5,
            0xcb | 0xcf | 0xd3 => 9,
            _ => 1,
        };
        if marker < 0x80 {
            wide.extend([0xcf, 0, 0, 0, 0, 0, 0, 0]);
        }
        wide.extend(packed.split_off(..token_bytes).expect("whole MessagePack"));
    }
    wide
}
