import assert from "node:assert/strict";
import { test } from "node:test";
import { Content } from "../dist/index.js";
import { unpack } from "../dist/pack/records.js";
import { binary, bomb, frame, hex, number, string } from "./packs.js";
import { ack, atVersionOne, update } from "./scripted-relay.js";

const BASE = Content.from([["a", "abcdef"]]);
const EXAMPLE = hex("016100 016201026869 016302016108 0d04 082d2d 0e0b000100");
const LIMIT_BYTES = 1 << 20;
const read = (pack) => unpack(pack, BASE, LIMIT_BYTES);
const seeded = (seed) => (bound) => (seed = (seed * 48271) % 2147483647) % bound;

test("the protocol's example gives its changes, in any kind of frame", () => {
  const { digest } = Content.from(Object.entries({ b: "hi", c: "cde--acc" }));
  for (const pack of [
    frame([EXAMPLE]),
    frame([[], ...Array.from(EXAMPLE, (byte) => [byte]), []]),
    frame([EXAMPLE], { header: "20 19" }),
    frame([EXAMPLE], { header: "80 00 19000000" }),
    Buffer.concat([frame([EXAMPLE], { header: "04 00" }), hex("00000000")]),
  ]) {
    assert.equal(BASE.apply(read(pack)).digest, digest);
  }
});

test("random steps give the value that they describe", () => {
  const below = seeded(11);
  const bytes = (length) => Array.from({ length }, () => below(256));
  for (let round = 0; round < 100; round++) {
    const [base, value, steps] = [bytes(500), [], []];
    for (let count = below(20), cursor = 0; count > 0; count--) {
      const [kind, length, from] = [below(3), 1 + below(200), below(300)];
      const own = kind === 1 ? [] : bytes(length);
      const old = kind === 0 ? [] : base.slice(from, from + length);
      const move = kind === 0 ? [] : number(2 * Math.abs(from - cursor) + Number(from < cursor));
      if (kind !== 0) cursor = from + length;
      steps.push(...number(4 * length + kind), ...move, ...own);
      value.push(...Array.from({ length }, (_, at) => (own[at] ?? 0) + (old[at] ?? 0)));
    }
    const records = [...string("é"), 2, ...string("a"), ...number(value.length), ...steps];
    const cut = below(records.length);
    const pack = frame([records.slice(0, cut), records.slice(cut)]);
    assert.deepEqual(unpack(pack, Content.from([["a", Uint8Array.from(base)]]), LIMIT_BYTES), [
      { key: "é", value: Uint8Array.from(value) },
    ]);
  }
});

test("malformed records and frames are unusable", () => {
  const records = {
    "an unknown record": "0161 04",
    "a short value": "0161 01 05 00",
    "a repeated key": "016100 016100",
    "an endless number": "ff".repeat(20),
    "a missing base": "0161 02 0162 01 0500",
    "an empty step": "0161 02 0161 01 00 0500",
    "an unknown step": "0161 02 0161 01 070000",
    "a step past the value": "0161 02 0161 01 0900",
    "a step past the base": "0161 02 0161 02 090a",
    "a step before the base": "0161 02 0161 01 0505",
  };
  const whole = frame([EXAMPLE]);
  const packs = {
    "a window over 8 MiB": frame([EXAMPLE], { header: "00 69" }),
    "a segment over 8 MiB": frame([EXAMPLE], { header: "a0 01008000" }),
    "a dictionary": frame([EXAMPLE], { header: "01 68 07" }),
    "a second frame": Buffer.concat([whole, frame([[]])]),
    "a block over 128 KiB": frame([[...string("a"), 1, ...number(2 ** 18)], 2 ** 18]),
    "endless empty blocks": frame(Array(1000).fill([])),
  };
  for (const [name, text] of Object.entries(records)) packs[name] = frame([hex(text)]);
  for (let end = 0; end < whole.length; end++) packs[`a cut at ${end}`] = whole.subarray(0, end);
  for (const [name, pack] of Object.entries(packs)) assert.equal(read(pack), "unusable", name);
});

test("a damaged pack never throws, and never passes the limit", () => {
  const below = seeded(5);
  for (let round = 0; round < 5000; round++) {
    const pack = frame([EXAMPLE], { header: "00 00" });
    // Half are marked as compressed, so that the damage reaches the decoder's tables.
    if (round % 2) pack[6] |= 4;
    for (let count = 1 + below(6); count > 0; count--)
      pack[5 + below(pack.length - 5)] = below(256);
    const changes = unpack(pack, BASE, 1000);
    if (typeof changes === "string") continue;
    assert.ok(changes.reduce((sum, { value }) => sum + (value?.length ?? 0), 0) <= 1000);
  }
});

test("bombs stop at the limit", () => {
  assert.equal(read(bomb), "too-large");
  assert.equal(read(frame(Array(10_000).fill(2 ** 17))), "unusable");
  const copy = (n) => [
    ...string(`k${n}`),
    2,
    ...string("a"),
    ...number(1e5),
    ...number(4e5 + 1),
    0,
  ];
  const copies = (length) => frame([Array.from({ length }, (_, n) => copy(n)).flat()]);
  const large = Content.from([["a", new Uint8Array(1e5)]]);
  assert.equal(unpack(copies(10), large, LIMIT_BYTES).length, 10);
  assert.equal(unpack(copies(11), large, LIMIT_BYTES), "too-large");
});

const TWO = update(1, 2, { a: "12" });
const APPENDS = frame([hex("0161 02 0161 02 0500 0432")]);

test("a pack's parts are joined, and plain changes may follow", async (t) => {
  const { peer, following } = await atVersionOne(t);
  assert.match(peer.url, /packs=true/);
  peer.send(binary(TWO, APPENDS.subarray(0, 7), true), binary(TWO, APPENDS.subarray(7)));
  assert.deepEqual(await peer.next(), ack(2));
  assert.equal(following.content.text("a"), "12");
  peer.send(update(2, 3, { a: "3" }));
  assert.deepEqual(await peer.next(), ack(3));
});

test("a malformed pack, a bomb, and a missing or wrong base are replaced by a snapshot", async (t) => {
  for (const bad of [
    binary(TWO, hex("00")),
    binary(TWO, bomb),
    binary(TWO, frame([hex("0161 02 0162 02 0500 0432")])),
    binary(update(1, 2, { a: "x2" }), APPENDS),
  ]) {
    const { peer, following, errors } = await atVersionOne(t, { maxUpdateBytes: LIMIT_BYTES });
    peer.send(bad);
    assert.equal((await peer.next()).snapshot, true);
    assert.deepEqual([await peer.next(), following.content.text("a")], [ack(1), "1"]);
    peer.send(binary({ ...TWO, from: 0 }, frame([hex("0161 01 02 3132")])));
    assert.deepEqual([await peer.next(), errors], [ack(2), []]);
  }
});

test("a relay is left for a bad snapshot, a bad message or a pack without end", async (t) => {
  for (const [code, ...messages] of [
    ["too_large", binary({ ...TWO, from: 0 }, bomb)],
    ["bad_digest", binary({ ...TWO, from: 0 }, APPENDS)],
    ["bad_message", binary(TWO, APPENDS).subarray(0, -1)],
    ["too_large", ...Array(3).fill(binary(TWO, Buffer.alloc(40_000), true))],
  ]) {
    const { relay, peer, seen, errors } = await atVersionOne(t, { maxUpdateBytes: 100_000 });
    peer.send(...messages);
    await relay.accept();
    assert.deepEqual({ seen, errors }, { seen: [1], errors: [code] });
  }
});
