// A message channel `c` on the scripted relay.
import { edgeOf, scriptedRelay, update } from "./scripted-relay.js";

const keyOf = (number) => String(number).padStart(16, "0");

/** A snapshot that holds the messages `held`. Each one's body is its number. `expiries` is by number. */
export function messages(
  version,
  held,
  { last = held.at(-1), cancelled = [], expiries = {} } = {},
) {
  const times = {};
  for (const [number, atMs] of Object.entries(expiries)) {
    (times[`expires/${keyOf(number).slice(0, -1)}`] ??= [])[number % 10] = atMs;
  }
  return update(0, version, {
    last: String(last),
    ...Object.fromEntries(held.map((number) => [keyOf(number), String(number)])),
    ...Object.fromEntries(cancelled.map((number) => [`cancelled/${keyOf(number)}`, ""])),
    ...Object.fromEntries(Object.entries(times).map(([key, list]) => [key, list.join(",")])),
  });
}

export const upTo = (last) => Array.from({ length: last }, (_, index) => index + 1);

export const span = (first, last, outcome, output) => ({
  first,
  last,
  outcome,
  ...(output && { output }),
});

export function storageOf(items = []) {
  const map = new Map(items);
  return { map, getItem: (name) => map.get(name), setItem: (name, text) => map.set(name, text) };
}

export function deferred() {
  let resolve;
  return Object.assign(new Promise((done) => (resolve = done)), { resolve });
}

/**
 * An edge that runs `c`, and whose center has `known` of it. `calls` lists what its handlers got;
 * `handle` gets the same, and decides how they end.
 */
export async function running(t, { handle, options, known = {}, tellTime, ...edgeOptions } = {}) {
  const relay = await scriptedRelay(t, { tellTime });
  const { edge, errors } = edgeOf(t, [relay], edgeOptions);
  const calls = [];
  const call = (what) => (calls.push(what), handle?.(what));
  const handlers = options?.batchSize
    ? { onBatch: (batch) => call(batch.map(({ number }) => number)) }
    : { onMessage: ({ number }) => call(number) };
  edge.runMessages("c", { ...handlers, onMissed: (count) => call(`missed ${count}`) }, options);
  let newest;
  // Like the center, it takes an edge that it does not know to have joined just now.
  const joined = () => Number(newest?.changes.find(({ key }) => key === "last")?.value ?? 0);
  if (known) void relay.next("cursor").then((asked) => tell(asked, { joined: joined(), ...known }));
  const peer = await relay.accept();
  /** The next message of one type. Like a relay, it answers a subscription with a snapshot. */
  const next = async (type) => {
    const message = await peer.next();
    if (message.type === "subscribe") peer.send(newest);
    return message.type === type ? message : next(type);
  };
  const send = (snapshot) => peer.send((newest = snapshot));
  return { relay, edge, errors, calls, peer, next, send };
}

export function tell({ response }, known) {
  response.end(JSON.stringify({ cursor: 0, joined: 0, ...known }));
}

/** Runs `snapshot` until a call that `isFatal`, and gives the storage as a crash there leaves it. */
export async function crashed(t, snapshot, isFatal, { storage = storageOf(), options } = {}) {
  const left = deferred();
  const handle = (what) => isFatal(what) && left.resolve(storageOf(storage.map));
  const { send, edge } = await running(t, { storage, options, handle });
  send(snapshot);
  await left;
  await edge.close();
  return left;
}
