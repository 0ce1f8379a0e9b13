/** @import { Rollout, RolloutState, WaveProgress } from "../api-types.js" */
/** @import { Context } from "../live.js" */
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { href } from "../route.js";
import { bar } from "./bar.js";
import { badge, card, muted, notice } from "./basics.js";
import { confirm } from "./confirm.js";

/** @param {RolloutState | null} state */
export function isUnderWay(state) {
  return state === "running" || state === "paused";
}

/** @param {Context} context @param {Rollout} rollout */
export function rolloutCard(context, rollout) {
  const { channel, version, state, plan, reason } = rollout;
  const onFailure = plan.on_failure === "pause" ? "pauses" : "rolls back";
  const aside = [
    muted(`gate ${plan.gate}% · bake ${plan.bake} · ${onFailure} on failure`),
    badge(state),
    ...(context.canWrite && isUnderWay(state) ? commands(context, rollout) : []),
  ];
  const details = href(["channels", channel], { version });
  return card(
    `Rollout of version ${version}`,
    aside,
    reason !== null &&
      notice(
        state === "paused" ? "warn" : "bad",
        h("strong", { class: "said" }, reason),
        rollout.rollback_version !== null && [
          `Version ${rollout.rollback_version} restored the earlier content.`,
          h("a", { href: details }, `See how version ${version} fared`),
        ],
      ),
    h(
      "ol",
      { class: "waves" },
      rollout.waves.map((wave, index) => waveItem(rollout, wave, index)),
    ),
  );
}

/** @param {Rollout} rollout @param {WaveProgress} progress @param {number} index */
function waveItem(rollout, { wave, state, edges, acked, failed, bake_left_seconds }, index) {
  const current = isUnderWay(rollout.state) && index === rollout.wave;
  const answers = `${count(acked)} of ${plural(edges, "edge")} acked`;
  const facts = failed > 0 ? `${answers} · ${count(failed)} failed` : answers;
  const baking =
    bake_left_seconds === null
      ? undefined
      : `baking · ${duration(Math.max(1, Math.ceil(bake_left_seconds)) * 1000)} left`;
  const unstarted = { waiting: "Not admitted", skipped: "Added nobody" };
  return h(
    "li",
    { "aria-current": current && "step" },
    h("div", {}, h("code", {}, wave), badge(state, baking)),
    bar({ acked, failed, pending: edges - acked - failed }),
    muted(state === "waiting" || state === "skipped" ? unstarted[state] : facts),
  );
}

/** @param {Context} context @param {Rollout} rollout */
function commands({ api, refresh }, { channel, version, wave, waves }) {
  const next = waves[wave + 1];
  const promote = () =>
    confirm({
      title: `Promote version ${version} of ${channel}?`,
      consequence: next
        ? `This wave passes without waiting for its gate or bake, and the wave ${next.wave} gets the version.`
        : "The last wave passes without waiting for its gate or bake, and the rollout ends.",
      verb: "Promote",
      act: () => api.command(channel, "rollout/promote", { version, wave }).then(refresh),
    });
  const abort = () =>
    confirm({
      title: `Abort version ${version} of ${channel}?`,
      consequence:
        "The earlier content is published as the next version, and every edge returns to it.",
      verb: "Abort and roll back",
      danger: true,
      act: () => api.command(channel, "rollout/abort", { version }).then(refresh),
    });
  return [
    h("button", { type: "button", class: "primary", onclick: promote }, "Promote"),
    h("button", { type: "button", onclick: abort }, "Abort"),
  ];
}
