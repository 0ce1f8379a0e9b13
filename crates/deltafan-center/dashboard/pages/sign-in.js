/** The form that asks for a token. */
import { messageOf } from "../api.js";
import { h } from "../dom.js";

/**
 * @param {(token: string) => Promise<void>} enter
 * @param {string | null} draftAuthor Whose drafts the tab holds, if any.
 * @param {string} [reason] Why the last token failed.
 */
export function signInPage(enter, draftAuthor, reason) {
  const token = /** @type {HTMLInputElement} */ (
    h("input", { id: "token", type: "password", required: true, autocomplete: "off" })
  );
  const problem = h("p", { class: "notice bad", role: "alert" }, reason);
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    enter(token.value).catch((/** @type {unknown} */ thrown) => {
      problem.textContent = messageOf(thrown);
      token.select();
    });
  };
  return h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    h("label", {}, "Token", token),
    problem,
    draftAuthor !== null &&
      h(
        "p",
        { class: "notice warn" },
        `This tab holds a draft by ${draftAuthor}. Signing in as anyone else discards it.`,
      ),
    h("button", { type: "submit", class: "primary" }, "Sign in"),
    h(
      "p",
      { class: "muted" },
      "The center keeps its first token in ",
      h("code", {}, "admin.token"),
      ", in its data directory. For a read-only one, run ",
      h("code", {}, "deltafan token create --role viewer"),
      ".",
    ),
  );
}
