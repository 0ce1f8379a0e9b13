import { DeltafanError } from "../error.js";
import { jittered, sleep } from "../timing.js";
import { parseMessage } from "../wire.js";
import { readText } from "./http.js";
import { deliverRefusal, requestFrom, type Reader } from "./over-http.js";

/** Below the 30 s at which the strictest proxies give up. */
const WAIT_SECONDS = 25;
/** Polls that bring nothing new start about this far apart at least. */
const PACE_MS = 1000;

/** Reads a channel by long polls. */
export const pullUpdates: Reader = async (endpoint, stream, watchdog) => {
  const { channel } = stream;
  for (let first = true; ; first = false) {
    const startedAtMs = performance.now();
    const { version } = stream.resume();
    // The first poll does not wait, so that a silent relay is told from a quiet channel at once.
    const waitSeconds = first ? 0 : WAIT_SECONDS;
    watchdog.allow(waitSeconds * 1000 + endpoint.timeoutMs);
    const response = await requestFrom(endpoint, stream, "updates", watchdog.signal, waitSeconds);
    if (!response.ok && response.status !== 304) {
      await deliverRefusal(endpoint, stream, response);
      if (response.status !== 409) return;
    }
    const text = response.ok
      ? await readText(response, endpoint.maxUpdateBytes, () => {
          watchdog.allow(endpoint.timeoutMs);
        })
      : undefined;
    const message = text === undefined ? undefined : parseMessage(text);

    watchdog.signal.throwIfAborted();
    watchdog.allow(PACE_MS + endpoint.timeoutMs);
    endpoint.established();
    if (first) stream.subscribed();
    if (message) await endpoint.deliver(message);
    if (response.headers.has("deltafan-stale")) {
      const error = new DeltafanError("stale", "the relay has lost the center", { channel });
      await endpoint.deliver({ type: "error", error });
    }
    if (!first && stream.resume().version === version) {
      await sleep(startedAtMs + jittered(PACE_MS) - performance.now(), watchdog.signal);
    }
  }
};
