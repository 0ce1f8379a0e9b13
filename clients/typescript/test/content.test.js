import assert from "node:assert/strict";
import { test } from "node:test";
import { Content } from "../dist/index.js";

test("digests match the protocol's examples", () => {
  const digest = (entries) => Content.from(entries).digest;
  assert.equal(digest([]), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  assert.equal(
    digest([["a", "1"]]),
    "6c9e3aa603fda6091de4e1c05411308d71c129a5cca8eeeb337dbce9882b4ff9",
  );
  assert.equal(
    digest(Object.entries({ a: "1", "规则/b": Uint8Array.of(0, 255), empty: "" })),
    "2055be18d0cab5618e030be8a4e9f20fb2a7eaca25b6594a8a73dd176a68f7bb",
  );
  assert.equal(
    digest(Array.from({ length: 1000 }, (_, n) => [`k${n}`, `${n}`])),
    "fbe272993f546c4bc8b8bd4f2651b701d9423496d53c202f71441938dca60386",
  );
});

test("random changes give the digest of the same content built afresh, and leave the old intact", () => {
  let seed = 7;
  const below = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
  const model = new Map();
  let content = Content.empty;
  for (let round = 0; round < 40; round++) {
    const before = { content, model: new Map(model) };
    const changes = Array.from({ length: below(40) }, () => ({
      key: `k${below(500)}`,
      value: below(3) === 0 ? null : Uint8Array.of(below(4)),
    }));
    for (const { key, value } of changes) {
      if (value) model.set(key, value);
      else model.delete(key);
    }
    content = content.apply(changes);

    assert.equal(content.digest, Content.from(model).digest);
    assert.equal(content.size, model.size);
    assert.deepEqual(new Map(before.content), before.model);
    assert.deepEqual(new Map(before.content.apply(content.changesSince(before.content))), model);
  }
});

test("a byte-order mark stays in the text of a value", () => {
  assert.equal(Content.from([["a", "\ufeffx"]]).text("a"), "\ufeffx");
});
