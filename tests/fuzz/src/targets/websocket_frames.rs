//! A client's WebSocket bytes mean the same however they are split. The input's first four bytes
//! give the sizes of the reads.

use deltafan_relay::wire::websocket::{Close, Decoder, Inbound, Rules};

const MAX_MESSAGE_BYTES: usize = 300;

pub fn run(input: &[u8]) -> bool {
    let Some((sizes, stream)) = input.split_first_chunk::<4>() else { return false };
    let whole = decode(stream, std::iter::repeat(stream.len()));
    assert_eq!(decode(stream, sizes.iter().map(|size| 1 + usize::from(*size)).cycle()), whole);
    whole.1.is_ok() && !whole.0.is_empty()
}

/// A letter for its kind, and its payload.
type Frame = (char, Vec<u8>);

fn decode(mut stream: &[u8], sizes: impl Iterator<Item = usize>) -> (Vec<Frame>, Result<(), Close>) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    let mut reads =
        sizes.map_while(|size| stream.split_off(..size.min(stream.len())).filter(|read| !read.is_empty()));
    let outcome = reads.try_for_each(|read| {
        let rules = Rules { max_message_bytes: MAX_MESSAGE_BYTES, allows_deflate: true };
        decoder.feed(&mut read.to_vec(), rules, |frame| {
            let (kind, payload): (_, &[u8]) = match frame {
                Inbound::Message(payload) => ('m', payload),
                Inbound::Ping(payload) => ('p', payload),
                Inbound::Close => ('c', &[]),
                Inbound::Other => ('o', &[]),
            };
            assert!(payload.len() <= MAX_MESSAGE_BYTES);
            frames.push((kind, payload.to_vec()));
        })
    });
    (frames, outcome)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |first_byte: u8, payload_bytes: u8| {
        let length =
            if payload_bytes < 126 { vec![0x80 | payload_bytes] } else { vec![0xfe, 0, payload_bytes] };
        [vec![first_byte], length, vec![1, 2, 3, 4], vec![b'x'; payload_bytes.into()]].concat()
    };
    let whole_then_close = [vec![0, 1, 2, 90], frame(0x81, 5), frame(0x82, 200), frame(0x88, 0)];
    let ping_between_fragments = [vec![6, 0, 30, 3], frame(0x01, 150), frame(0x89, 3), frame(0x80, 150)];
    // One stored block of two bytes, and the start of a flush, under a mask of zeros.
    let deflated = vec![9, 9, 9, 9, 0xc1, 0x88, 0, 0, 0, 0, 0, 2, 0, 0xfd, 0xff, b'{', b'}', 0];
    vec![whole_then_close.concat(), ping_between_fragments.concat(), deflated]
}
