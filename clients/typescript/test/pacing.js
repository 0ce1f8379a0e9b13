// Lets a test set the pace of a link, with no real waiting.
import { once } from "node:events";
import { setImmediate } from "node:timers/promises";

/** No timer this long fires by itself in a test. */
export const LONG_MS = 1_000_000;

/** Gives a function that lets time pass for long timers. Mocking all would break those of `fetch`. */
export function longTimers(t) {
  const timers = new Map();
  let nowMs = 0;
  for (const kind of ["Timeout", "Interval"]) {
    const set = globalThis[`set${kind}`];
    const clear = globalThis[`clear${kind}`];
    t.mock.method(globalThis, `set${kind}`, (callback, delayMs, ...rest) => {
      const timer = set(callback, delayMs, ...rest);
      const periodMs = kind === "Interval" ? delayMs : undefined;
      const run = () => callback(...rest);
      if (delayMs >= LONG_MS) timers.set(timer, { run, dueMs: nowMs + delayMs, periodMs });
      return timer;
    });
    t.mock.method(globalThis, `clear${kind}`, (timer) => {
      timers.delete(timer);
      clear(timer);
    });
  }
  return async (durationMs) => {
    nowMs += durationMs;
    for (const [timer, long] of timers) {
      if (long.dueMs > nowMs) continue;
      if (long.periodMs) long.dueMs += long.periodMs;
      else clearTimeout(timer);
      long.run();
    }
    await setImmediate();
  };
}

/** Gives a function that writes to a response, and waits until the edge has dealt with that. */
export function watchBodies(t) {
  const { prototype } = ReadableStreamDefaultReader;
  const { read } = prototype;
  const lastSizes = new WeakMap();
  const progress = new EventTarget();
  let doneBytes = 0;
  // Asking for a chunk shows that the one before is dealt with.
  t.mock.method(prototype, "read", async function () {
    doneBytes += lastSizes.get(this) ?? 0;
    progress.dispatchEvent(new Event("read"));
    const chunk = await read.call(this);
    lastSizes.set(this, chunk.value?.length);
    return chunk;
  });
  return async (response, bytes) => {
    const goalBytes = doneBytes + Buffer.byteLength(bytes);
    response.write(bytes);
    while (doneBytes < goalBytes) await once(progress, "read");
  };
}
