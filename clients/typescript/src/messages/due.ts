/** How messages lie in a channel's content. */
import type { Content } from "../content.js";
import { fromUtf8 } from "../encoding.js";
import type { Message } from "./options.js";

/** What an edge must deal with next: the numbers from `first` to `last`. */
export interface Due {
  readonly kind: "messages" | "missed" | "cancelled" | "skipped";
  readonly first: number;
  readonly last: number;
  readonly messages: readonly Message[];
}

const NUMBER_DIGITS = 16;
const CANCELLED = "cancelled/";
const EXPIRES = "expires/";
const MESSAGE_CHANNEL_KEY = /^(last|skipped|(cancelled\/)?\d{16}|expires\/\d{15})$/;

/** Whether `content` has `last`, and no key that a message channel could not have. */
export function isOfMessages(content: Content): boolean {
  if (!/^\d{1,16}$/.test(content.text("last") ?? "")) return false;
  for (const [key] of content) if (!MESSAGE_CHANNEL_KEY.test(key)) return false;
  return true;
}

/** Whether `content` is that of a message channel, and has a message. */
export function holdsMessages(content: Content): boolean {
  return isOfMessages(content) && content.size > (content.get("skipped") ? 2 : 1);
}

/** In Unix milliseconds by the center's clock. An earlier release of the center did not say. */
export function expiryMs(content: Content, number: number): number | undefined {
  const times = content.text(EXPIRES + keyOf(number).slice(0, -1));
  const time = times?.split(",")[number % 10];
  return time ? Number(time) : undefined;
}

/** The newest message's number. A deleted channel has none. */
export function lastNumber(content: Content): number | undefined {
  if (content.size === 0) return undefined;
  const last = content.text("last") ?? "";
  if (!/^\d{1,16}$/.test(last)) throw new Error("this is not a message channel: use follow()");
  return Number(last);
}

export function bodyOf(content: Content, number: number): Uint8Array | undefined {
  return content.get(keyOf(number));
}

/** What starts at `first`, with at most `batchSize` messages, and none past `end`. */
export function dueAt(content: Content, first: number, end: number, batchSize: number): Due {
  const messages: Message[] = [];
  let next = first;
  for (; next <= end && messages.length < batchSize; next++) {
    const body = bodyOf(content, next);
    if (!body) break;
    messages.push({ number: next, body, text: fromUtf8(body) });
  }
  if (next > first) return { kind: "messages", first, last: next - 1, messages };
  while (next <= end && isCancelled(content, next)) next++;
  if (next > first) return { kind: "cancelled", first, last: next - 1, messages };
  const skipped = skippedThrough(content, first);
  if (skipped !== undefined) return { kind: "skipped", first, last: skipped, messages };
  return { kind: "missed", first, last: afterGap(content, first, end) - 1, messages };
}

/** Searches by number or by key, whichever is the shorter list. */
function afterGap(content: Content, first: number, end: number): number {
  if (end - first <= content.size) {
    let next = first;
    while (next <= end && !bodyOf(content, next) && !isCancelled(content, next)) next++;
    return next;
  }
  let next = end + 1;
  for (const [key] of content) {
    const digits = key.startsWith(CANCELLED) ? key.slice(CANCELLED.length) : key;
    const number = digits.length === NUMBER_DIGITS ? Number(digits) : NaN;
    if (number > first && number < next) next = number;
  }
  return next;
}

/** The end of the stretch that has `number`, among those that a restored center gave to no message. */
function skippedThrough(content: Content, number: number): number | undefined {
  for (const stretch of content.text("skipped")?.split(",") ?? []) {
    const [first = NaN, last = NaN] = stretch.split("-").map(Number);
    if (first <= number && number <= last) return last;
  }
  return undefined;
}

function isCancelled(content: Content, number: number): boolean {
  return content.get(CANCELLED + keyOf(number)) !== undefined;
}

function keyOf(number: number): string {
  return String(number).padStart(NUMBER_DIGITS, "0");
}
