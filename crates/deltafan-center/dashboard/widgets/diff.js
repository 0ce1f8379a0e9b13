/** How one key differs, with the changed words marked. */
/** @import { KeyDiff } from "../api-types.js" */
/** @import { Child, Leaf } from "../dom.js" */
/** @import { Line } from "../text/hunks.js" */
import { h } from "../dom.js";
import { bytes, count, plural } from "../format.js";
import { toText } from "../text/bytes.js";
import { hunksBetween, parseHunks } from "../text/hunks.js";
import { compare } from "../text/lines.js";
import { hasPrivateKey } from "../text/private-keys.js";
import { badge, button, muted } from "./basics.js";
import { onDemand, saveFile } from "./loading.js";

/** @typedef {(side: "old" | "new") => Promise<Uint8Array<ArrayBuffer>>} Reader */

const LINES_AT_ONCE = 400;
const LARGEST_COMPARED_BYTES = 32 << 20;
/**
 * A stretch of a line is folded if it has more characters than `same` or `changed`, whichever it
 * is. `keep` characters stay visible at each end.
 */
const FOLD = { same: 240, changed: 4000, keep: 80 };
const WORDS = /[\p{L}\p{N}_]+|[^]/gu;

/**
 * @param {KeyDiff} diff
 * @param {object} options
 * @param {Reader} [options.read] Absent if the token may not read values.
 * @param {boolean} [options.isSecret]
 * @param {boolean} [options.readsAtOnce] Whether values are read without being asked for.
 * @param {Child} [options.actions]
 */
export function keyDiff(diff, { read, isSecret, readsAtOnce, actions }) {
  const { key, change, old_bytes, new_bytes, text, hidden } = diff;
  const sizes = [old_bytes, new_bytes].filter((size) => size !== null);
  const body = () => {
    if (text !== null) return lineList(parseHunks(text));
    if (!read) return remark("A viewer's token does not show values.");
    if (Math.max(...sizes) > LARGEST_COMPARED_BYTES) {
      return remark("Too large to compare in a browser.", ...downloads(diff, read));
    }
    const isConcealed = Boolean(isSecret || hidden);
    const whyUnlessSecret = hidden ? "It holds a private key." : "Not loaded.";
    return onDemand({
      why: isSecret ? "Secret: reading it is recorded as an event." : whyUnlessSecret,
      verb: isConcealed ? "Reveal and compare" : "Load and compare",
      atOnce: readsAtOnce,
      load: () => compareValues(diff, read, { isRevealed: isConcealed }),
    });
  };
  const facts = muted(sizes.map(bytes).join(" → "));
  return h(
    "article",
    { class: "diff", "data-key": key },
    h(
      "header",
      {},
      h("h3", {}, key),
      badge(change),
      facts,
      h("span", { class: "actions" }, actions),
    ),
    body(),
  );
}

/**
 * @param {KeyDiff} diff @param {Reader} read
 * @param {{ isRevealed: boolean }} options Whether the person has already asked to see a secret.
 */
async function compareValues(diff, read, { isRevealed }) {
  const nothing = new Uint8Array();
  const [old, now] = await Promise.all([
    diff.old_bytes === null ? nothing : read("old"),
    diff.new_bytes === null ? nothing : read("new"),
  ]);
  const oldText = toText(old);
  const newText = toText(now);
  if (oldText === null || newText === null) {
    return remark("Binary, so there are no lines to compare.", ...downloads(diff, read));
  }
  if (oldText === newText)
    return remark(oldText ? "The value is the same." : "The value is empty.");
  const load = () => Promise.resolve(lineList(hunksBetween(oldText, newText)));
  if (isRevealed || ![oldText, newText].some(hasPrivateKey)) return load();
  return onDemand({ why: "It holds a private key.", verb: "Reveal and compare", load });
}

/** @param {KeyDiff} diff @param {Reader} read */
function downloads({ key, old_bytes, new_bytes }, read) {
  /** @param {"old" | "new"} side */
  const download = (side) =>
    button(`Download the ${side} value`, async () => saveFile(key, await read(side)), "link");
  return [old_bytes !== null && download("old"), new_bytes !== null && download("new")];
}

/** @param {Leaf[]} body */
function remark(...body) {
  return h("p", { class: "muted inline" }, body);
}

/** @param {Line[]} lines */
function lineList(lines) {
  const partners = pairUp(lines);
  const list = h("pre");
  const more = h("p", { class: "muted inline" });
  const showMore = () => {
    const from = list.childElementCount;
    const next = lines.slice(from, from + LINES_AT_ONCE);
    list.append(...next.map((line) => drawLine(line, partners.get(line))));
    const left = lines.length - list.childElementCount;
    if (left === 0) more.remove();
    else more.replaceChildren(plural(left, "more line"), button("Show more", showMore, "link"));
  };
  const whole = h("div", {}, list, more);
  showMore();
  return whole;
}

/** Matches the first line that a change removes with the first that it adds, and so on. @param {Line[]} lines */
function pairUp(lines) {
  /** @type {Map<Line, Line>} */
  const partners = new Map();
  /** @type {Line[]} */
  let removed = [];
  let added = 0;
  for (const line of lines) {
    const endsChange = line.sign === " " || (line.sign === "-" && added > 0);
    if (endsChange) {
      removed = [];
      added = 0;
    }
    if (line.sign === "-") removed.push(line);
    const partner = line.sign === "+" && removed[added++];
    if (partner) partners.set(line, partner).set(partner, line);
  }
  return partners;
}

/** @param {Line} line @param {Line} [partner] */
function drawLine({ sign, text }, partner) {
  if (sign === "@") return h("span", { class: "muted" }, text.trimEnd());
  const tag = { "+": "ins", "-": "del" }[sign] ?? "span";
  // A line's ending shows only where it is what changed.
  const showsEnding =
    partner && partner.text.slice(-2).includes("\r") !== text.slice(-2).includes("\r");
  /** @param {string} line */
  const trim = (line) => line.replace(showsEnding ? /\n$/ : /\r?\n$|\r$/, "");
  if (!partner)
    return h(tag, {}, sign, folded(trim(text), sign === " " ? FOLD.same : FOLD.changed));

  /** @param {string} line */
  const wordsOf = (line) => trim(line).match(WORDS) ?? [];
  const old = wordsOf(sign === "-" ? text : partner.text);
  const now = wordsOf(sign === "-" ? partner.text : text);
  const pieces = compare(old, now).flatMap(({ removed, added, same }) => {
    const changed = (sign === "-" ? removed : added).join("");
    const mark = changed !== "" && h("mark", {}, folded(changed, FOLD.changed));
    return [mark, ...folded(same.join(""), FOLD.same)];
  });
  return h(tag, {}, sign, pieces);
}

/** @param {string} text @param {number} longest @returns {Leaf[]} */
function folded(text, longest) {
  const characters = text.length > longest ? Array.from(text) : [];
  if (characters.length <= longest) return [text];
  const middle = characters.slice(FOLD.keep, -FOLD.keep);
  const unfold = () => fold.replaceWith(h("span", {}, middle.join("")));
  const fold = button(`${count(middle.length)} characters`, unfold, "fold");
  return [characters.slice(0, FOLD.keep).join(""), fold, characters.slice(-FOLD.keep).join("")];
}
