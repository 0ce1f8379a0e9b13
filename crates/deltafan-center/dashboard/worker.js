/**
 * A service worker. If the center does not serve the dashboard, this opens it from the copy that
 * `offline.js` keeps.
 */

/**
 * @typedef {object} FetchEvent
 * @property {Request} request
 * @property {string} clientId
 * @property {string} resultingClientId
 * @property {(response: Promise<Response>) => void} respondWith
 */

const PATIENCE_MS = 2500;
const SCOPE = new URL("./", location.href).href;
/**
 * The ids of the pages that were opened from the copy. They take their other files from it too.
 * @type {Set<string>}
 */
const fromCopy = new Set();

addEventListener("fetch", (untyped) => {
  const event = /** @type {FetchEvent} */ (/** @type {unknown} */ (untyped));
  const { request, clientId, resultingClientId } = event;
  if (request.mode === "navigate" && request.url.split(/[?#]/)[0] === SCOPE) {
    event.respondWith(openPage(request, resultingClientId));
  } else if (fromCopy.has(clientId) && request.url.startsWith(`${SCOPE}dashboard/`)) {
    event.respondWith(copyOf(request.url).then((copy) => copy ?? fetch(request)));
  }
});

/** @param {Request} request @param {string} client */
async function openPage(request, client) {
  const fresh = fetch(request);
  /** @type {Promise<undefined>} */
  const late = new Promise((resolve) => setTimeout(resolve, PATIENCE_MS));
  const response = await Promise.race([fresh.catch(() => undefined), late]);
  const copy = response && response.status < 500 ? undefined : await copyOf(SCOPE);
  if (copy) fromCopy.add(client);
  return copy ?? fresh;
}

/** @param {string} url */
function copyOf(url) {
  return caches.match(url, { cacheName: SCOPE });
}
