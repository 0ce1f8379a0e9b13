/** One key: reading its value, and changing it in the draft. */
/** @import { Api } from "../api.js" */
/** @import { Context, View } from "../live.js" */
/** @import { ChannelInfo } from "../api-types.js" */
import { h } from "../dom.js";
import { Draft, kindOf, sizeOf } from "../draft.js";
import { bytes } from "../format.js";
import { href, hrefWith } from "../route.js";
import { fromBase64, fromText, toBase64, toText } from "../text/bytes.js";
import { afterEditing, forEditing, hiddenFeatures } from "../text/editing.js";
import { badge, button, empty, muted, notice } from "../widgets/basics.js";
import { onDemand, saveFile } from "../widgets/loading.js";
import { channelHeader } from "./channel-frame.js";

const LARGEST_EDITED_BYTES = 1 << 20;
const LARGEST_FILE_BYTES = 16 << 20;

/** What a version has under `key`, or null. @param {Api} api @param {ChannelInfo} info @param {string} key @param {number | string} version */
export async function findKey(api, { channel, deleted }, key, version) {
  if (deleted) return null;
  const { keys } = await api.channel(channel, "/keys", { version, prefix: key, limit: 1 });
  return keys.find((row) => row.key === key) ?? null;
}

/** @param {Context} context @param {ChannelInfo} info @param {string} key @returns {Promise<View>} */
export async function keyPage(context, info, key) {
  const { api, route, refresh } = context;
  const { channel, secret } = info;
  const draft = route.query.version ? undefined : Draft.of(info);
  const shownVersion = route.query.version ?? info.version;
  const inChannel = await findKey(api, info, key, shownVersion);
  // If the draft has changed the key, editing goes on from the version in which that change began.
  const { version, was } = draft?.changeOf(key) ?? {
    version: Number(shownVersion),
    was: inChannel,
  };
  const facts = h("span", { class: "inline" });
  const place = h("div", { class: "value" });
  /** The published value, once it has been read. @type {string | undefined} */
  let published;

  const read = async () => {
    const drafted = draft?.changeOf(key)?.base64;
    if (typeof drafted === "string") return fromBase64(drafted);
    const value = await api.value(channel, key, version);
    if (value.length <= LARGEST_EDITED_BYTES) published = toBase64(value);
    return value;
  };
  /** @param {Uint8Array | null} value */
  const write = (value) => {
    const base64 = value && toBase64(value);
    if (base64 === published) draft?.drop(key);
    else draft?.put({ key, base64, version, was });
    showFacts();
  };
  /** @param {Uint8Array | null} value */
  const replaceValue = (value) => {
    write(value);
    showValue();
  };
  const download = button("Download", async () => saveFile(key, await read()));
  const remove = button("Delete", () => replaceValue(null));
  const undo = button("Undo my change", () => {
    draft?.drop(key);
    // What the change replaced may no longer be the newest value, so the page is read again.
    place.replaceChildren(empty("Loading…"));
    refresh();
  });
  const upload = button("Replace from a file", async () => {
    const value = await pickFile();
    if (value) replaceValue(value);
  });
  const review = h(
    "a",
    { class: "button primary", href: href(["channels", channel, "draft"]) },
    "Review and publish",
  );

  const currentSize = () => {
    const change = draft?.changeOf(key);
    return change ? sizeOf(change) : (was?.bytes ?? null);
  };
  const showFacts = () => {
    const change = draft?.changeOf(key);
    const size = currentSize();
    const state = change ? badge(kindOf(change), `${kindOf(change)} in the draft`) : "";
    facts.replaceChildren(state, muted(size !== null && bytes(size), !draft && ` in v${version}`));
    download.hidden = size === null;
    remove.hidden = size === null || !was;
    undo.hidden = !change;
    review.hidden = !draft?.changes.length;
  };
  const showValue = () => {
    const change = draft?.changeOf(key);
    const size = currentSize();
    if (size === null) {
      const words = change ? "The draft deletes this key." : `Version ${version} has no such key.`;
      place.replaceChildren(empty(words));
    } else if (size > LARGEST_EDITED_BYTES) {
      place.replaceChildren(empty("Too large to edit here. It can be downloaded, and replaced."));
    } else {
      const atOnce = !secret || change !== undefined;
      const load = async () => textBox(await read(), draft && write, route.query);
      const why = "This value is secret: reading it is recorded as an event.";
      const overwrite = () => place.replaceChildren(textBox(new Uint8Array(), write, {}));
      const box = onDemand({ why, verb: "Reveal", atOnce, load });
      if (!atOnce && draft) box.append(button("Type a new value instead", overwrite, "link"));
      place.replaceChildren(box);
    }
  };
  showFacts();
  showValue();

  const all = h("a", { href: hrefWith(route, { key: null, line: null, column: null }) }, "Keys");
  const editor = h(
    "section",
    { class: "card", "aria-label": "Editor" },
    h(
      "header",
      {},
      h("h2", { class: "inline" }, all, muted("/"), h("span", { class: "key" }, key)),
      facts,
    ),
    place,
    h("footer", {}, download, draft && [upload, remove, undo, review]),
  );
  const body = [
    ...channelHeader(context, info, "Keys"),
    was?.sha256 !== inChannel?.sha256 &&
      notice(
        "warn",
        `This key has changed in the channel since your draft of it began, at version ${version}. Undo your change to see it as it is now.`,
      ),
    editor,
  ];
  return { title: `${key} in ${channel}`, body, refreshMs: null };
}

/**
 * @param {Uint8Array} value
 * @param {((value: Uint8Array) => void) | undefined} onEdit Without it, the box is for reading.
 * @param {{ line?: string, column?: string }} caret
 */
function textBox(value, onEdit, { line, column = "1" }) {
  const text = toText(value);
  if (text === null) return empty("This value is binary. It can be downloaded, and replaced.");
  const box = /** @type {HTMLTextAreaElement} */ (
    h("textarea", {
      "aria-label": "Value",
      readonly: !onEdit,
      spellcheck: "false",
      autocomplete: "off",
      autocapitalize: "off",
      autocorrect: "off",
      oninput: () => onEdit?.(fromText(afterEditing(text, box.value))),
    })
  );
  box.value = forEditing(text);
  if (line) requestAnimationFrame(() => placeCaret(box, Number(line), Number(column)));
  const kept = hiddenFeatures(text).join("; ");
  const hint = `It has ${kept}.${onEdit ? " What you do not touch stays as it is." : ""}`;
  return h("div", {}, box, kept && h("p", { class: "muted" }, hint));
}

/**
 * Lines and columns count from 1, and a column is one character.
 * @param {HTMLTextAreaElement} box
 * @param {number} line
 * @param {number} column
 */
function placeCaret(box, line, column) {
  const lines = box.value.split("\n", line);
  const start = Array.from(lines.pop() ?? "")
    .slice(0, column - 1)
    .join("");
  const at = [...lines, start].join("\n").length;
  box.setSelectionRange(at, at);
  box.focus();
}

/** Asks for a file and returns its bytes, or null if the person picks none. */
async function pickFile() {
  const input = /** @type {HTMLInputElement} */ (h("input", { type: "file" }));
  await new Promise((resolve) => {
    input.onchange = input.oncancel = resolve;
    input.click();
  });
  const file = input.files?.[0];
  if (file && file.size > LARGEST_FILE_BYTES) {
    throw new Error(`A file over ${bytes(LARGEST_FILE_BYTES)} needs \`deltafan put\`.`);
  }
  return file ? new Uint8Array(await file.arrayBuffer()) : null;
}
