/** @import { Child } from "../dom.js" */
import { messageOf } from "../api.js";
import { h } from "../dom.js";

/**
 * Asks before changing the fleet. The dialog stays open, with the cause, if the center refuses.
 * @param {object} question
 * @param {string} question.title
 * @param {Child} question.consequence
 * @param {string} question.verb
 * @param {boolean} [question.danger]
 * @param {boolean} [question.withNote] Offers a box for the history's message.
 * @param {(note: string | undefined) => Promise<void>} question.act
 */
export function confirm({ title, consequence, verb, danger, withNote, act }) {
  const note = /** @type {HTMLInputElement} */ (
    h("input", { maxlength: 200, autocomplete: "off" })
  );
  const problem = h("p", { class: "notice bad", role: "alert" });
  let busy = false;

  /** @param {Event} event */
  const submit = async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    try {
      await act(note.value.trim() || undefined);
      dialog.close();
    } catch (thrown) {
      problem.textContent = messageOf(thrown);
    }
    busy = false;
  };

  const form = h(
    "form",
    { onsubmit: (event) => void submit(event) },
    h("h2", { id: "question" }, title),
    h("p", {}, consequence),
    withNote && h("label", {}, "Note for the history", note),
    problem,
    h(
      "footer",
      {},
      h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
      h("button", { type: "submit", class: danger ? "danger" : "primary" }, verb),
    ),
  );
  const dialog = /** @type {HTMLDialogElement} */ (
    h("dialog", { "aria-labelledby": "question" }, form)
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
