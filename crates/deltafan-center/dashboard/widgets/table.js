/** @import { Child } from "../dom.js" */
/** @import { Route } from "../route.js" */
import { h } from "../dom.js";
import { hrefWith } from "../route.js";
import { empty } from "./basics.js";

/** However large the fleet, a page asks for and draws no more rows than this. */
export const PAGE_ROWS = 50;

/**
 * @template Row
 * @param {Row[]} rows
 * @param {object} layout
 * @param {(row: Row) => string | number} layout.key
 * @param {[title: string, cell: (row: Row) => Child, look?: "number" | "wide" | "gauge"][]} layout.columns
 * @param {Child} layout.whenEmpty
 */
export function table(rows, { key, columns, whenEmpty }) {
  if (rows.length === 0) return empty(whenEmpty);
  const head = columns.map(([title, , look]) => h("th", { scope: "col", class: look }, title));
  const body = rows.map((row) =>
    h(
      "tr",
      { "data-key": key(row) },
      columns.map(([, cell, look]) => h("td", { class: look }, cell(row))),
    ),
  );
  return h(
    "div",
    { class: "scroll" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)),
  );
}

/** @param {Route} route @param {"after" | "before"} parameter @param {string | number | null} next */
export function pager(route, parameter, next) {
  const onFirst = route.query[parameter] === undefined;
  if (onFirst && next === null) return null;
  /** @param {string} text @param {string | number | null} cursor */
  const link = (text, cursor) =>
    h("a", { href: hrefWith(route, { [parameter]: cursor }), "data-key": text }, text);
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    !onFirst && link("First page", null),
    next !== null && link("Next page", next),
  );
}
