import { DeltafanError } from "../error.js";
import { jittered, sleep } from "../timing.js";
import { readMessage } from "./http.js";
import { deliverRefusal, requestFrom, type Reader } from "./over-http.js";

/** Below the 30 s at which the strictest proxies give up. */
const WAIT_SECONDS = 25;
/** Relays cut a longer wait to this. */
const LONGEST_WAIT_SECONDS = 55;
/** Polls that bring nothing new start about this far apart at least. */
const PACE_MS = 1000;

/** Reads a channel by long polls. */
export const pullUpdates: Reader = async (endpoint, stream, watchdog) => {
  const { channel } = stream;
  const askedSeconds = Math.min(endpoint.heartbeatSeconds ?? 0, LONGEST_WAIT_SECONDS);
  const noteBytes = (): void => {
    stream.isReceiving = true;
    watchdog.allow(endpoint.timeoutMs);
  };
  for (let first = true; ; first = false) {
    const startedAtMs = performance.now();
    const from = first ? stream.resume() : stream.nextPoll();
    // The first poll does not wait, so that a silent relay is told from a quiet channel at once.
    const wait = first ? 0 : Math.max(WAIT_SECONDS, askedSeconds);
    watchdog.allow(wait * 1000 + endpoint.timeoutMs);
    const response = await requestFrom(endpoint, stream, from, "updates", watchdog.signal, {
      wait,
      // Without this, an audit cannot ask what is applied.
      audits: true,
    });
    if (!response.ok && response.status !== 304) {
      await deliverRefusal(endpoint, stream, response);
      if (response.status !== 409) return;
    }
    const message =
      response.ok && (await readMessage(response, endpoint.maxUpdateBytes, noteBytes));
    stream.isReceiving = false;

    watchdog.signal.throwIfAborted();
    watchdog.allow(PACE_MS + endpoint.timeoutMs);
    endpoint.established();
    if (first) stream.subscribed();
    // This goes first, so that an edge that leaves for it takes no old content.
    if (response.headers.has("deltafan-stale")) {
      const error = new DeltafanError("stale", "the relay has lost the center", { channel });
      await endpoint.deliver({ type: "error", error });
    }
    if (message) await endpoint.deliver(message);
    if (response.status === 304) await endpoint.deliver({ type: "current", channel });
    if (!first && stream.nextPoll().version <= from.version) {
      await sleep(startedAtMs + jittered(PACE_MS) - performance.now(), watchdog.signal);
    }
  }
};
