/** Tables, and the links that page through them. */
/** @import { Child } from "../dom.js" */
/** @import { Route } from "../route.js" */
import { h } from "../dom.js";
import { hrefWith } from "../route.js";
import { empty } from "./basics.js";

/** However large the fleet, a page draws no more rows than this. */
export const PAGE_ROWS = 50;
const MAX_TURNED_PAGES = 200;
/**
 * The API only pages forward. So for each next page that a pager has offered, this holds the
 * address of the page before it.
 * @type {Map<string, string>}
 */
const pagesBefore = new Map();

/**
 * @template Row
 * @typedef {[title: string, cell: (row: Row) => Child, look?: "number" | "wide" | "gauge"]} Column
 */

/**
 * @template Row
 * @param {Row[]} rows
 * @param {object} layout
 * @param {(row: Row) => string | number} layout.key
 * @param {(Column<Row> | false)[]} layout.columns
 * @param {Child} layout.whenEmpty
 */
export function table(rows, { key, columns, whenEmpty }) {
  if (rows.length === 0) return empty(whenEmpty);
  const shown = columns.filter((column) => column !== false);
  const head = shown.map(([title, , look]) => h("th", { scope: "col", class: look }, title));
  const body = rows.map((row) =>
    h(
      "tr",
      { "data-key": key(row) },
      shown.map(([title, cell, look]) => h("td", { class: look, "data-title": title }, cell(row))),
    ),
  );
  return h(
    "div",
    { class: "scroll" },
    h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)),
  );
}

/** @param {Route} route @param {"after" | "before" | "page"} parameter @param {string | number | null} next */
export function pager(route, parameter, next) {
  const onFirst = route.query[parameter] === undefined;
  if (onFirst && next === null) return null;
  /** @param {string | number | null | undefined} start */
  const address = (start) => hrefWith(route, { [parameter]: start });
  const here = address(route.query[parameter]);
  const previous = onFirst ? undefined : pagesBefore.get(here);
  if (next !== null) pagesBefore.set(address(next), here);
  for (const oldest of [...pagesBefore.keys()].slice(0, -MAX_TURNED_PAGES)) {
    pagesBefore.delete(oldest);
  }
  /** @param {string} text @param {string} href */
  const link = (text, href) => h("a", { href, "data-key": text }, text);
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    !onFirst && previous !== address(null) && link("First page", address(null)),
    previous !== undefined && link("Previous page", previous),
    next !== null && link("Next page", address(next)),
  );
}
