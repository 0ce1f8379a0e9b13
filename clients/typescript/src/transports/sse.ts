import { createParser } from "eventsource-parser";
import { DeltafanError } from "../error.js";
import { parseMessage, type RelayMessage } from "../wire.js";
import { chunks } from "./http.js";
import { deliverRefusal, requestFrom, type Reader } from "./over-http.js";
import { patienceMs } from "./transport.js";

/** Relays split updates into messages of at most 256 KiB. */
const EVENT_LIMIT_BYTES = 1024 * 1024;
const EVENT_END = "\n\n";

/**
 * Reads a channel's event stream. It uses `fetch` in browsers too, since `EventSource` hides
 * heartbeats and the reason for a refusal.
 */
export const readEvents: Reader = async (endpoint, stream, watchdog) => {
  watchdog.allow(endpoint.timeoutMs);
  const heartbeat = endpoint.heartbeatSeconds;
  const from = stream.resume();
  const response = await requestFrom(endpoint, stream, from, "events", watchdog.signal, {
    heartbeat,
  });
  if (!response.ok) return deliverRefusal(endpoint, stream, response);

  const events: string[] = [];
  const parser = createParser({
    maxBufferSize: EVENT_LIMIT_BYTES,
    onEvent: ({ data }) => events.push(data),
  });
  let last: RelayMessage | undefined;
  let ending = "";
  const decoder = new TextDecoder();
  for await (const chunk of chunks(response)) {
    const text = decoder.decode(chunk, { stream: true });
    ending = (ending + text).slice(-EVENT_END.length);
    stream.isReceiving = ending !== EVENT_END;
    parser.feed(text);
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
    watchdog.allow(last ? patienceMs(endpoint) : endpoint.timeoutMs);
  }
  if (last?.type === "error" && last.error.code === "superseded") return;
  throw new DeltafanError("disconnected", "the relay ended the event stream");
};
