/** Who is signed in. The token lives in this tab's session storage, and never in a cookie. */
import { Api } from "./api.js";

/** @typedef {{ api: Api, role: string, name: string | null, canWrite: boolean }} Session */

const STORAGE_NAME = "deltafan.token";

/** Takes the token out of a `#token=…` address, so that it stays out of history and bookmarks. */
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", "#/");
  return token;
}

export function storedToken() {
  return sessionStorage.getItem(STORAGE_NAME);
}

/** @param {string} pasted @returns {Promise<Session>} */
export async function signIn(pasted) {
  const token = pasted.trim();
  if (!/^[\w-]+\.[\w-]+\.[\w-]+$/.test(token)) throw new Error("That is not a deltafan token.");
  const api = new Api(token);
  const { role, name } = await api.get("whoami");
  if (!["admin", "publisher", "viewer"].includes(role)) {
    throw new Error(
      `The dashboard takes an admin, publisher or viewer token, not one for the role ${role}.`,
    );
  }
  sessionStorage.setItem(STORAGE_NAME, token);
  return { api, role, name, canWrite: role !== "viewer" };
}

export function forgetToken() {
  sessionStorage.removeItem(STORAGE_NAME);
}
