import { createParser } from "eventsource-parser";
import { DeltafanError } from "../error.js";
import { parseMessage, type RelayMessage } from "../wire.js";
import { textChunks } from "./http.js";
import { deliverRefusal, requestFrom, type Reader } from "./over-http.js";
import { HEARTBEAT_MS } from "./transport.js";

/** Relays split updates into messages of at most 256 KiB. */
const EVENT_LIMIT_BYTES = 1024 * 1024;

/**
 * Reads a channel's event stream. It uses `fetch` in browsers too, since `EventSource` hides
 * heartbeats and the reason for a refusal.
 */
export const readEvents: Reader = async (endpoint, stream, watchdog) => {
  watchdog.allow(endpoint.timeoutMs);
  const response = await requestFrom(endpoint, stream, "events", watchdog.signal);
  if (!response.ok) return deliverRefusal(endpoint, stream, response);

  const events: string[] = [];
  const parser = createParser({
    maxBufferSize: EVENT_LIMIT_BYTES,
    onEvent: ({ data }) => events.push(data),
  });
  let last: RelayMessage | undefined;
  for await (const chunk of textChunks(response)) {
    parser.feed(chunk);
    for (const message of events.splice(0).map(parseMessage)) {
      if (!message) continue;
      watchdog.signal.throwIfAborted();
      // A relay that is starting also answers 200, so only a message proves the subscription.
      if (!last) {
        endpoint.established();
        stream.subscribed();
      }
      last = message;
      await endpoint.deliver(message);
    }
    if (last) watchdog.allow(HEARTBEAT_MS + endpoint.timeoutMs);
  }
  if (last?.type === "error" && last.error.code === "superseded") return;
  throw new DeltafanError("disconnected", "the relay ended the event stream");
};
