/** Loading a value only when it is asked for, and saving one as a file. */
import { messageOf } from "../api.js";
import { h } from "../dom.js";
import { button, muted } from "./basics.js";

/**
 * A place for something that a button loads.
 * @param {{ why: string, verb: string, atOnce?: boolean, load: () => Promise<Node> }} options
 */
export function onDemand({ why, verb, atOnce, load }) {
  const place = h("p", { class: "inline on-demand" });
  const start = () => {
    place.replaceChildren(muted("Loading…"));
    load().then(
      (loaded) => place.replaceWith(loaded),
      (/** @type {unknown} */ thrown) => {
        const cause = h("span", { class: "bad said", role: "alert" }, messageOf(thrown));
        place.replaceChildren(cause, button("Try again", start, "link"));
      },
    );
  };
  if (atOnce) start();
  else place.append(muted(why), button(verb, start, "link"));
  return place;
}

/** @param {string} key @param {Uint8Array<ArrayBuffer>} value */
export function saveFile(key, value) {
  const href = URL.createObjectURL(new Blob([value], { type: "application/octet-stream" }));
  h("a", { href, download: key.split("/").at(-1) }).click();
  URL.revokeObjectURL(href);
}
