/** What this tab keeps across a reload. Signing out removes all of it. */

const PREFIX = "deltafan:";

/** @param {string} name @returns {unknown} Null if there is none. */
export function stored(name) {
  return JSON.parse(sessionStorage.getItem(PREFIX + name) ?? "null");
}

/**
 * @param {string} name @param {unknown} value Null removes it.
 * @returns {boolean} False if there was no room. The older value is then gone too.
 */
export function store(name, value) {
  sessionStorage.removeItem(PREFIX + name);
  try {
    if (value !== null) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** The names in use that begin with `start`. @param {string} start */
export function storedNames(start) {
  return Object.keys(sessionStorage)
    .filter((name) => name.startsWith(PREFIX + start))
    .map((name) => name.slice(PREFIX.length));
}

/** Removes everything, or only the names that begin with `start`. */
export function clearStorage(start = "") {
  for (const name of storedNames(start)) store(name, null);
}
