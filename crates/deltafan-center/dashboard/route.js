/** Everything that a page shows is in the address's fragment, so any view can be linked to. */

/** @typedef {Record<string, string | number | null | undefined>} Query */
/** @typedef {{ path: string[], query: Record<string, string | undefined> }} Route */

/** @param {Query} [query] Empty values are left out. */
export function queryString(query = {}) {
  const parameters = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined && value !== null && value !== "") parameters.set(name, String(value));
  }
  return parameters.size > 0 ? `?${parameters.toString()}` : "";
}

/** @param {string[]} path @param {Query} [query] */
export function href(path, query) {
  // Names may hold a colon, which needs no escape here.
  const segments = path.map((segment) => encodeURIComponent(segment).replaceAll("%3A", ":"));
  return `#/${segments.join("/")}${queryString(query)}`;
}

/** @param {Route} route @param {Query} changes */
export function hrefWith({ path, query }, changes) {
  return href(path, { ...query, ...changes });
}

/** @returns {Route} */
export function currentRoute() {
  const [path = "", ...query] = location.hash.slice(1).split("?");
  return {
    path: path.replace(/%3A/gi, ":").split("/").filter(Boolean),
    query: Object.fromEntries(new URLSearchParams(query.join("?"))),
  };
}
