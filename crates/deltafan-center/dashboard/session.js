/** Who is signed in. The token lives in this tab's session storage, and never in a cookie. */
/** @import { TokenInfo } from "./api-types.js" */
import { Api } from "./api.js";
import { store, stored } from "./storage.js";

/** @typedef {TokenInfo & { token: string }} Credentials */
/** @typedef {{ api: Api, role: string, name: string | null, author: string, canWrite: boolean }} Session */

/** Takes the token out of a `#token=…` address, so that it stays out of history and bookmarks. */
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", "#/");
  return token;
}

/** Returns the session from before a reload. It does not ask the center, which may be away. */
export function resumeSession() {
  const credentials = /** @type {Credentials | null} */ (stored("credentials"));
  return credentials && sessionOf(credentials);
}

/** @param {string} pasted */
export async function signIn(pasted) {
  const token = pasted.trim();
  if (!/^[\w-]+\.[\w-]+\.[\w-]+$/.test(token)) throw new Error("That is not a deltafan token.");
  const { id, role, name } = await new Api(token).get("whoami");
  if (!["admin", "publisher", "viewer"].includes(role)) {
    throw new Error(
      `The dashboard takes an admin, publisher or viewer token, not one for the role ${role}.`,
    );
  }
  endSession();
  const credentials = { token, id, role, name };
  store("credentials", credentials);
  return sessionOf(credentials);
}

/**
 * Leaves the drafts in place for their author, so that an expired token costs nobody their work.
 */
export function endSession() {
  store("credentials", null);
  store("recent", null);
}

/** @param {Credentials} credentials @returns {Session} */
function sessionOf({ token, id, role, name }) {
  // As in the history, tokens with one name are one author.
  const author = name ?? `${role} ${id}`;
  return { api: new Api(token), role, name, author, canWrite: role !== "viewer" };
}
