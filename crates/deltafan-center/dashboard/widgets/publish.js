/** The form that publishes a draft, with a note and a plan. */
/** @import { ChannelInfo, DryRun, Plan, Settings } from "../api-types.js" */
/** @import { Draft, Release } from "../draft.js" */
/** @import { Context } from "../live.js" */
import { messageOf, nullIf, Refusal } from "../api.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { href } from "../route.js";
import { card, formValues, muted, notice } from "./basics.js";
import { confirm } from "./confirm.js";

/** @typedef {ChannelInfo & Settings} Channel */

/**
 * @param {Context} context @param {Channel} info @param {Draft} draft
 * @param {{ isStale: boolean }} options Whether the channel has a newer version than the draft's base.
 */
export function publishCard(context, info, draft, { isStale }) {
  const problem = h("p", { class: "notice bad", role: "alert" });
  const submit = h("button", { type: "submit", class: "primary", disabled: isStale }, "Publish…");
  const plan = planFields(draft.release);
  const showPlan = () => {
    const isUnused = draft.release.how !== "waves";
    plan.hidden = isUnused;
    plan.toggleAttribute("disabled", isUnused);
  };
  const how = howChoices(context, info, draft);
  showPlan();

  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    problem.replaceChildren();
    submit.toggleAttribute("disabled", true);
    ask(context, info, draft, form)
      .catch((/** @type {unknown} */ thrown) => {
        problem.append(h("span", { class: "said" }, messageOf(thrown)));
        const fault = thrown instanceof Refusal && thrown.fault;
        const editor = href(["channels", info.channel, "keys"], { ...fault });
        if (fault) problem.append(h("a", { href: editor }, "Go to the fault"));
      })
      .finally(() => submit.toggleAttribute("disabled", false));
  };
  /** @param {Event} event */
  const oninput = (event) => {
    draft.release = { ...draft.release, ...formValues(event) };
    showPlan();
  };
  const form = h(
    "form",
    { class: "publish", onsubmit, oninput },
    field("Note for the history", { name: "note", value: draft.release.note }),
    how,
    plan,
    problem,
    h("footer", {}, isStale && muted("Move the draft onto the newest version first."), submit),
  );
  return card("Publish", null, form);
}

/** @param {Context} context @param {Channel} info @param {Draft} draft */
function howChoices({ role }, { rollout_policy: policy, enforce_policy }, draft) {
  const maySkip = !policy || !enforce_policy || role === "admin";
  const choices = Object.entries({
    policy:
      policy &&
      `By the channel's ${enforce_policy ? "enforced " : ""}policy: ${describePlan(policy)}`,
    now: maySkip && `To every edge at once${policy ? ", skipping the policy" : ""}`,
    waves: maySkip && "In waves of my own",
  }).filter(([, words]) => words);
  // If "at once" was chosen while there was no policy, that was not a choice to skip one that was
  // set later.
  const isOutdated = draft.release.how === "now" && policy && !draft.release.sawPolicy;
  draft.release = { ...draft.release, sawPolicy: Boolean(policy) };
  if (isOutdated || !choices.some(([value]) => value === draft.release.how)) {
    draft.release = { ...draft.release, how: policy ? "policy" : "now" };
  }
  const radios = choices.map(([value, words]) => {
    const checked = value === draft.release.how;
    return h("label", {}, h("input", { type: "radio", name: "how", value, checked }), words);
  });
  return h("fieldset", { class: "radios" }, h("legend", {}, "Release"), radios);
}

/** @param {Release} release */
function planFields({ waves, bake, gate, onFailure }) {
  const options = Object.entries({ rollback: "Roll back", pause: "Pause" }).map(([value, words]) =>
    h("option", { value, selected: value === onFailure }, words),
  );
  const share = { type: "number", min: 0, max: 100, step: "any" };
  return h(
    "fieldset",
    { class: "plan", "aria-label": "Plan" },
    field("Waves", {
      name: "waves",
      value: waves,
      required: true,
      placeholder: "env=canary,10%,100%",
    }),
    field("Bake", { name: "bake", value: bake, placeholder: "30s" }),
    field("Gate, in %", { name: "gate", value: gate, placeholder: "95", ...share }),
    h("label", {}, "If a wave fails", h("select", { name: "onFailure" }, options)),
  );
}

/** @param {string} label @param {import("../dom.js").Attributes} attributes */
function field(label, attributes) {
  return h("label", {}, label, h("input", { autocomplete: "off", ...attributes }));
}

/** @param {Plan} plan */
function describePlan({ waves, bake, gate }) {
  return `${waves.join(" → ")}, bake ${bake}, gate ${gate}%`;
}

/** @param {Channel} info @param {Draft} draft */
function requestOf({ rollout_policy }, { changes, base, release }) {
  const rollout = {
    waves: release.waves.split(",").map((wave) => wave.trim()),
    bake: release.bake.trim() || undefined,
    gate: release.gate ? Number(release.gate) : undefined,
    on_failure: release.onFailure,
  };
  return {
    changes: changes.map(({ key, base64 }) =>
      base64 === null ? { key, deleted: true } : { key, base64 },
    ),
    if_version: base,
    message: release.note.trim() || undefined,
    rollout: release.how === "waves" ? rollout : undefined,
    // Only a policy that this page has shown is skipped, and not one that was set since.
    now: release.how === "now" && rollout_policy !== null,
    refuse_mass_delete: true,
  };
}

/**
 * Repeats the form's choices in the dialog, since they may have been made long before.
 * @param {Channel} info
 * @param {Release} release
 */
function choiceNotices({ deleted, rollout_policy: policy }, release) {
  const note = release.note.trim();
  const verb = release.how === "now" ? "skips" : "takes the place of";
  return [
    policy !== null &&
      release.how !== "policy" &&
      notice("warn", `This ${verb} the channel's policy: ${describePlan(policy)}.`),
    deleted && notice("warn", "This creates the channel again, with only these keys."),
    note !== "" && h("p", { class: "said" }, `Note for the history: “${note}”`),
  ];
}

/**
 * Tries the draft in a dry run, and asks whether to publish it.
 * @param {Context} context @param {Channel} info @param {Draft} draft @param {Element} form
 */
async function ask({ api, refresh }, info, draft, form) {
  const { channel } = info;
  const request = { ...requestOf(info, draft), allow_mass_delete: false, allow_growth: false };
  /** @type {string[]} */
  const warnings = [];
  /**
   * If a guard refuses, notes a warning that the person may overrule, and tries again without that
   * guard. Returns null if someone has published meanwhile.
   * @returns {Promise<DryRun | null>}
   */
  const dryRun = () =>
    api.command(channel, "dry-run", request).catch((/** @type {unknown} */ thrown) => {
      const code = thrown instanceof Refusal && thrown.code;
      const flag = code === "mass_delete" ? "allow_mass_delete" : "allow_growth";
      if ((code !== "mass_delete" && code !== "size_guard") || request[flag]) {
        return nullIf("version_conflict")(thrown);
      }
      request[flag] = true;
      warnings.push(messageOf(thrown).replace(/; if that is meant.*/, "."));
      return dryRun();
    });
  const forecast = await dryRun();
  if (!form.isConnected) return;
  if (forecast === null) {
    refresh();
    return;
  }
  if (forecast.diff.to === forecast.diff.from) {
    throw new Error("The channel already holds these values, so there is nothing to publish.");
  }

  const { online, offline, waves } = forecast;
  const later = offline > 0 ? `, and ${plural(offline, "more edge")} on coming back` : "";
  const waveItems = waves.map(({ wave, edges }) =>
    h("li", {}, h("code", {}, wave), ` adds ${plural(edges, "edge")}`),
  );
  confirm({
    title: `Publish ${plural(request.changes.length, "change")} to ${channel}?`,
    consequence:
      waves.length > 0
        ? "It goes out in waves:"
        : `It goes to ${plural(online, "edge")} at once${later}.`,
    details: [
      waves.length > 0 && h("ol", { class: "forecast" }, waveItems),
      ...choiceNotices(info, draft.release),
      ...warnings.map((warning) => notice("warn", warning)),
    ],
    verb: warnings.length > 0 ? "Publish anyway" : "Publish",
    danger: warnings.length > 0,
    async act(_, idempotencyKey) {
      const published = await api
        .command(channel, "versions", request, idempotencyKey)
        .catch(nullIf("version_conflict"));
      if (published === null) {
        refresh();
        throw new Error(
          "Someone has published meanwhile, so this was refused. Your draft is kept.",
        );
      }
      draft.clear();
      location.hash = href(["channels", channel]);
    },
  });
}
