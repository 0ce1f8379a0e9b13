// Writes packs by hand, including those that a real relay never would.
import { createHash } from "node:crypto";

export const hex = (text) => Buffer.from(text.replaceAll(/\s/g, ""), "hex");

export function number(value) {
  return value < 128 ? [value] : [(value % 128) + 128, ...number(Math.floor(value / 128))];
}

export const string = (bytes) => [...number(Buffer.from(bytes).length), ...Buffer.from(bytes)];

/** A zstd frame with an 8 MiB window. A block is its bytes, or a number of `repeated` bytes. */
export function frame(blocks, { header = "00 68", repeated = 0 } = {}) {
  const encoded = blocks.flatMap((block, index) => {
    const isRun = typeof block === "number";
    const head = Buffer.alloc(3);
    const isLast = index === blocks.length - 1;
    head.writeUIntLE((isRun ? block * 8 + 2 : block.length * 8) + Number(isLast), 0, 3);
    return [head, Buffer.from(isRun ? [repeated] : block)];
  });
  return Buffer.concat([hex(`28b52ffd ${header}`), ...encoded]);
}

/** An update, or a part of one, as a binary message. */
export function binary(update, pack, more) {
  const head = { ...update, changes: undefined, more, pack_bytes: pack.length };
  return Buffer.concat([Buffer.from(`${JSON.stringify(head)}\n`), pack]);
}

/** A pack of a few kilobytes that truly holds a value of 256 MiB. */
export const bomb = frame([[...string("a"), 1, ...number(2 ** 28)], ...Array(2048).fill(2 ** 17)]);

export const sha256 = (value) => createHash("sha256").update(value).digest("hex");

export const insert = (text) => [...number(4 * text.length), ...Buffer.from(text)];
export const copy = (length) => [...number(4 * length + 1), 0];

export function blobRecord(key, value, { base = "", block = [], size = value.length } = {}) {
  const name = [...hex(sha256(value)), ...number(size)];
  return [...string(key), 3, ...name, ...string(base), ...string(block)];
}
