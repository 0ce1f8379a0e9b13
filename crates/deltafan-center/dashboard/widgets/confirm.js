/** The dialog that asks before a command is sent. */
/** @import { Child } from "../dom.js" */
import { messageOf, Refusal } from "../api.js";
import { h } from "../dom.js";

const DOUBT =
  "The center did not say whether this happened. Try again to find out: it cannot happen twice.";

/**
 * Asks before acting. The dialog cannot be closed while it waits for the center. If the center
 * refuses, the dialog stays open and shows the cause.
 * @param {object} question
 * @param {string} question.title
 * @param {Child} [question.consequence]
 * @param {Child} [question.details] Warnings and the like, below the consequence.
 * @param {string} [question.verb] Without this and `act`, the dialog only informs.
 * @param {boolean} [question.danger]
 * @param {{ label: string, required?: boolean }} [question.field] Offers a box for one line of text.
 * @param {(text: string, idempotencyKey: string) => unknown} [question.act]
 */
export function confirm({ title, consequence, details, verb, danger, field, act }) {
  const input = /** @type {HTMLInputElement} */ (
    h("input", { required: field?.required, autocomplete: "off", spellcheck: "false" })
  );
  const problem = h("p", { class: "notice bad", role: "alert" });
  const cancel = h(
    "button",
    { type: "button", onclick: () => dialog.close() },
    act ? "Cancel" : "Close",
  );
  const proceed = h("button", { type: "submit", class: danger ? "danger" : "primary" }, verb);
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");

  /** Whether an attempt got no reply, and no later one has told what became of it. */
  let isInDoubt = false;

  /** @param {boolean} isBusy */
  const setBusy = (isBusy) => {
    dialog.ariaBusy = String(isBusy);
    dialog.setAttribute("closedby", isBusy ? "none" : "closerequest");
    for (const control of [cancel, proceed]) control.toggleAttribute("disabled", isBusy);
    // The center recognises a repeat only if it is the same request.
    input.disabled = isBusy || isInDoubt;
    proceed.textContent = isBusy ? "Waiting for the center…" : (verb ?? "");
  };
  const submit = async () => {
    setBusy(true);
    problem.replaceChildren();
    try {
      await act?.(input.value.trim(), idempotencyKey);
      dialog.close();
    } catch (thrown) {
      isInDoubt =
        thrown instanceof Refusal &&
        (thrown.mayHaveHappened || (isInDoubt && thrown.isBeforeHandling));
      problem.append(h("span", { class: "said" }, isInDoubt ? DOUBT : messageOf(thrown)));
      setBusy(false);
      cancel.focus();
    }
  };
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    void submit();
  };

  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "question" }, title),
    consequence && h("p", {}, consequence),
    details,
    field && h("label", {}, field.label, input),
    problem,
    h("footer", {}, cancel, act && proceed),
  );
  const dialog = /** @type {HTMLDialogElement} */ (
    h("dialog", { "aria-labelledby": "question" }, form)
  );
  dialog.addEventListener("cancel", (event) => {
    if (dialog.ariaBusy === "true") event.preventDefault();
  });
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** Closes any open dialog, except one that is waiting for the center. */
export function closeQuestion() {
  for (const dialog of document.querySelectorAll("dialog")) {
    if (dialog.ariaBusy !== "true") dialog.close();
  }
}
