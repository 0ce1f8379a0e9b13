/** The reasons that edges gave for rejecting a version. */
/** @import { Reason } from "../api-types.js" */
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { card, edgeLink, muted } from "./basics.js";

const SHOWN_REASONS = 20;

/** Failures grouped by what the edges said. @param {string} title @param {Reason[]} reasons @param {Node} [listLink] */
export function failuresCard(title, reasons, listLink) {
  const hidden = reasons.length - SHOWN_REASONS;
  return card(
    title,
    [hidden > 0 && muted(`${plural(hidden, "rarer reason")} not shown`), listLink],
    reasonList(reasons.slice(0, SHOWN_REASONS)),
  );
}

/** @param {Reason[]} reasons */
export function reasonList(reasons) {
  const items = reasons.map(({ reason, count: edges, examples }) =>
    h(
      "li",
      { "data-key": reason },
      h("strong", { class: "bad" }, plural(edges, "edge")),
      h(
        "div",
        {},
        h("pre", {}, reason),
        h(
          "span",
          { class: "inline" },
          examples.map(edgeLink),
          edges > examples.length && muted(`and ${count(edges - examples.length)} more`),
        ),
      ),
    ),
  );
  return h("ul", { class: "reasons" }, items);
}
