/** Bounds for the zstd decoder, which trusts every size that a frame claims. */
import { Decompress } from "fzstd";

const MAGIC = 0xfd2fb528;
const WINDOW_LIMIT_BYTES = 8 * 1024 * 1024;
const BLOCK_LIMIT_BYTES = 128 * 1024;
const BLOCK_HEADER_BYTES = 3;
const REPEATED_BYTE_BLOCK = 1;

/** The frame is sound as far as it goes, and ends early. */
export class CutShort extends RangeError {}

/** Decompresses exactly one frame, a block at a time and only as far as it is read. */
export function* decompress(frame: Uint8Array): Generator<Uint8Array, void> {
  const blocks: Uint8Array[] = [];
  const decoder = new Decompress((block) => blocks.push(block));
  const { headerBytes, checksumBytes } = checkHeader(frame);
  for (let start = 0, end = headerBytes, isLast = false; !isLast; start = end) {
    const head = numberAt(frame, end, BLOCK_HEADER_BYTES);
    const sizeBytes = head >> 3;
    if (sizeBytes > BLOCK_LIMIT_BYTES) throw new RangeError("a block is too large");
    isLast = (head & 1) === 1;
    end += BLOCK_HEADER_BYTES + (((head >> 1) & 3) === REPEATED_BYTE_BLOCK ? 1 : sizeBytes);
    if (isLast) end += checksumBytes;
    if (end > frame.length) throw new CutShort();
    // A second frame would bring a header of its own, unchecked.
    if (isLast && end !== frame.length) throw new RangeError("expected one whole frame");
    decoder.push(frame.subarray(start, end), isLast);
    yield* blocks.splice(0);
  }
}

/** The layout is in RFC 8878, section 3.1.1.1. */
function checkHeader(frame: Uint8Array): { headerBytes: number; checksumBytes: number } {
  const flags = numberAt(frame, 4, 1);
  if (numberAt(frame, 0, 4) !== MAGIC || flags & 3) {
    throw new RangeError("expected a zstd frame without a dictionary");
  }
  // A single segment's window is its whole content.
  const isSingleSegment = (flags & 0x20) !== 0;
  const sizeFieldBytes = flags >> 6 ? 1 << (flags >> 6) : Number(isSingleSegment);
  const descriptor = numberAt(frame, 5, isSingleSegment ? sizeFieldBytes : 1);
  const windowBytes = isSingleSegment
    ? descriptor
    : 2 ** (10 + (descriptor >> 3)) * (1 + (descriptor & 7) / 8);
  if (windowBytes > WINDOW_LIMIT_BYTES) throw new RangeError("the window is too large");
  return { headerBytes: (isSingleSegment ? 5 : 6) + sizeFieldBytes, checksumBytes: flags & 4 };
}

function numberAt(frame: Uint8Array, start: number, length: number): number {
  if (start + length > frame.length) throw new CutShort();
  return frame.subarray(start, start + length).reduceRight((sum, byte) => sum * 256 + byte, 0);
}
