//! WebSocket frames (RFC 6455).

use anyhow::{Result, ensure};

pub(crate) const TEXT: u8 = 1;
pub(crate) const BINARY: u8 = 2;
pub(crate) const CLOSE: u8 = 8;
pub(crate) const PING: u8 = 9;
pub(crate) const PONG: u8 = 10;

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const MAX_PAYLOAD_BYTES: u64 = 256 << 20;

pub(crate) struct Frame<'a> {
    pub(crate) opcode: u8,
    pub(crate) is_final: bool,
    pub(crate) payload: &'a [u8],
    pub(crate) size_bytes: usize,
}

/// The first frame that a server sent, or `None` if it is not yet complete.
pub(crate) fn parse(input: &[u8]) -> Result<Option<Frame<'_>>> {
    let [first, second, rest @ ..] = input else { return Ok(None) };
    ensure!(second & MASKED == 0, "the server masked a WebSocket frame");
    let length_bytes = match second {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    let Some((length, rest)) = rest.split_at_checked(length_bytes) else { return Ok(None) };
    let length = match length {
        [] => u64::from(*second),
        bytes => bytes.iter().fold(0, |length, byte| length << 8 | u64::from(*byte)),
    };
    ensure!(length <= MAX_PAYLOAD_BYTES, "the server began a WebSocket frame of {length} bytes");
    Ok(rest.get(..length as usize).map(|payload| Frame {
        opcode: first & 0x0f,
        is_final: first & FINAL != 0,
        payload,
        size_bytes: 2 + length_bytes + payload.len(),
    }))
}

pub(crate) fn write_as_server(out: &mut Vec<u8>, opcode: u8, payload: &[u8]) {
    write_header(out, opcode, 0, payload.len());
    out.extend_from_slice(payload);
}

pub(crate) fn write_as_client(out: &mut Vec<u8>, opcode: u8, payload: &[u8]) {
    let mask = fastrand::u32(..).to_ne_bytes();
    write_header(out, opcode, MASKED, payload.len());
    out.extend_from_slice(&mask);
    out.extend(payload.iter().enumerate().map(|(index, byte)| byte ^ mask[index % 4]));
}

fn write_header(out: &mut Vec<u8>, opcode: u8, mask_bit: u8, length: usize) {
    out.push(FINAL | opcode);
    match u16::try_from(length) {
        Ok(short @ ..126) => out.push(mask_bit | short as u8),
        Ok(medium) => {
            out.push(mask_bit | 126);
            out.extend_from_slice(&medium.to_be_bytes());
        }
        Err(_) => {
            out.push(mask_bit | 127);
            out.extend_from_slice(&(length as u64).to_be_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frame_of_each_length_class_parses_only_when_whole() {
        for length in [0, 125, 126, 65_535, 65_536] {
            let mut wire = Vec::new();
            write_as_server(&mut wire, TEXT, &vec![7; length]);
            let frame = parse(&wire).unwrap().unwrap();
            assert_eq!((frame.opcode, frame.payload.len(), frame.size_bytes), (TEXT, length, wire.len()));
            for cut in (0..wire.len()).take(12).chain([wire.len() - 1]) {
                assert!(parse(&wire[..cut]).unwrap().is_none());
            }
        }
    }
}
