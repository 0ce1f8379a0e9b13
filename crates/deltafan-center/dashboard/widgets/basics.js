/** The small pieces that every page is made of. */
/** @import { Presence } from "../api-types.js" */
/** @import { Child } from "../dom.js" */
/** @import { Route } from "../route.js" */
import { messageOf } from "../api.js";
import { h } from "../dom.js";
import { age } from "../format.js";
import { href, hrefWith } from "../route.js";

/** @typedef {"good" | "bad" | "warn" | "info" | "plain"} Tone */

const TYPING_PAUSE_MS = 200;
let typingTimer = 0;

/** @type {Record<string, Tone>} */
const TONES = {
  acked: "good",
  ran: "good",
  online: "good",
  passed: "good",
  done: "good",
  added: "good",
  failed: "bad",
  expired: "bad",
  unknown: "bad",
  lost: "bad",
  refused: "bad",
  deleted: "bad",
  diverged: "bad",
  rolled_back: "bad",
  pending: "warn",
  paused: "warn",
  changed: "warn",
  duplicate: "warn",
  secret: "warn",
  skipped_policy: "warn",
  held: "info",
  running: "info",
  baking: "info",
  verifying: "info",
};

/** A state, in its colour. @param {string} state @param {string} [text] */
export function badge(state, text = state.replace("_", " ")) {
  return h("span", { class: `badge ${TONES[state] ?? "plain"}` }, text);
}

/**
 * What to call an edge's state. A Nacos or Apollo client cannot show that it has applied a version.
 * @param {{ only_receives: boolean }} edge @param {string} state
 */
export function stateName({ only_receives }, state) {
  return only_receives && state === "acked" ? "received" : state;
}

/** @param {string} title @param {Child} aside @param {Child[]} body */
export function card(title, aside, ...body) {
  return h(
    "section",
    { class: "card", "data-key": title, "aria-label": title },
    h("header", {}, h("h2", {}, title), h("div", { class: "aside" }, aside)),
    ...body,
  );
}

/** @param {{ label: string, value: string, note?: Child, tone?: Tone, link?: string }[]} items */
export function figures(items) {
  return h(
    "dl",
    { class: "figures" },
    items.map(({ label, value, note, tone, link }) =>
      h(
        "div",
        { "data-key": label },
        h("dt", {}, label),
        h("dd", { class: `value ${tone ?? ""}` }, link ? h("a", { href: link }, value) : value),
        h("dd", { class: "muted" }, note),
      ),
    ),
  );
}

/** @param {Tone} tone @param {Child[]} body */
export function notice(tone, ...body) {
  return h("p", { class: `notice ${tone}` }, ...body);
}

/** Says which of these parameters narrow the page. @param {Route} route @param {string[]} parameters */
export function narrowingNotice(route, parameters) {
  const given = parameters.filter((name) => route.query[name]);
  const without = Object.fromEntries([...given, "after"].map((name) => [name, null]));
  const words = given.map((name) => `${name} ${route.query[name] ?? ""}`).join(" and ");
  const all = h("a", { href: hrefWith(route, without) }, "Show all");
  return (
    given.length > 0 &&
    notice("info", h("span", { class: "said" }, `Only those with ${words}.`), all)
  );
}

/** @param {Child[]} body */
export function empty(...body) {
  return h("p", { class: "empty" }, ...body);
}

/** @param {Child[]} body */
export function muted(...body) {
  return h("span", { class: "muted" }, ...body);
}

/** @param {string | null} time */
export function ago(time) {
  return time === null ? muted("–") : h("time", { datetime: time, title: time }, age(time));
}

/** Keeps texts such as "3 s ago" right, even on a page that is not refreshed. */
export function updateAges() {
  for (const time of document.querySelectorAll("time")) {
    const text = age(time.dateTime);
    if (time.textContent !== text) time.textContent = text;
  }
}

/**
 * A button that runs `act`. If that fails, the cause appears beside the button.
 * @param {string} text
 * @param {() => unknown} act
 * @param {string} [look]
 */
export function button(text, act, look) {
  /** @param {Event} event */
  const run = async ({ target }) => {
    const self = /** @type {Element} */ (target);
    self.parentElement?.querySelector(":scope > [role=alert]")?.remove();
    try {
      await act();
    } catch (thrown) {
      self.after(h("span", { class: "bad said", role: "alert" }, messageOf(thrown)));
    }
  };
  return h("button", { type: "button", class: look, onclick: (event) => void run(event) }, text);
}

/**
 * Prevents the default action of a form's event, and returns the form's fields.
 * @param {Event} event
 */
export function formValues(event) {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.currentTarget);
  return /** @type {Record<string, string>} */ (Object.fromEntries(new FormData(form)));
}

/** @param {string} digest */
export function shortDigest(digest) {
  return h("code", { class: "muted", title: digest }, digest.slice(0, 12));
}

/** @param {Record<string, string>} labels */
export function labelList(labels) {
  const items = Object.entries(labels).map(([name, value]) => h("code", {}, `${name}=${value}`));
  return h("span", { class: "labels" }, items);
}

/** @param {string} channel */
export function channelLink(channel) {
  return h("a", { class: "name", href: href(["channels", channel]) }, channel);
}

/** @param {string} edge */
export function edgeLink(edge) {
  return h("a", { class: "name", href: href(["edges", edge]) }, edge);
}

/**
 * An edge's link, and what is unusual about the edge.
 * @param {{ edge: string, presence: Presence, duplicate: boolean }} row
 */
export function edgeCell({ edge, presence, duplicate }) {
  return h(
    "span",
    { class: "inline" },
    edgeLink(edge),
    presence !== "steady" && badge(presence),
    duplicate && badge("duplicate"),
  );
}

/**
 * Links that pick one view of several.
 * @param {string} label @param {"tabs" | "choices"} look
 * @param {{ text: string, link: string, current: boolean }[]} items
 */
export function switcher(label, look, items) {
  return h(
    "nav",
    { class: look, "aria-label": label },
    items.map(({ text, link, current }) =>
      h("a", { href: link, "aria-current": current && "page" }, text),
    ),
  );
}

/**
 * A box that narrows the page while one types, through a parameter of the address.
 * @param {Route} route @param {string} parameter @param {string} label
 */
export function filterBox(route, parameter, label) {
  return h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    spellcheck: "false",
    value: route.query[parameter],
    oninput: ({ target }) => {
      const text = /** @type {HTMLInputElement} */ (target).value.trim();
      clearTimeout(typingTimer);
      const { hash } = location;
      typingTimer = setTimeout(() => {
        const next = hrefWith(route, { [parameter]: text, after: null, page: null });
        if (location.hash === hash) location.replace(next);
      }, TYPING_PAUSE_MS);
    },
  });
}
