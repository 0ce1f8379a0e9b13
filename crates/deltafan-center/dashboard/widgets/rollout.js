/** @import { Rollout, RolloutState, WaveProgress } from "../api-types.js" */
/** @import { Context } from "../live.js" */
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { href } from "../route.js";
import { bar } from "./bar.js";
import { badge, card, muted, notice } from "./basics.js";
import { confirm } from "./confirm.js";
import { reasonList } from "./reasons.js";

const NAMED_REASONS = 3;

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
        state === "paused" || rollout.waves.some(({ aborted }) => aborted) ? "warn" : "bad",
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
function waveItem(rollout, progress, index) {
  const { wave, edges, acked, failed, bake_left_seconds } = progress;
  const state = progress.aborted ? "aborted" : progress.state;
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
function commands({ api, refresh }, rollout) {
  const { channel, version, state, wave, waves } = rollout;
  const next = waves[wave + 1];
  const failed = waves.reduce((sum, each) => sum + each.failed, 0);
  const hasFailures = failed > 0 || state === "paused";
  /** @param {"rollout/promote" | "rollout/abort"} command @param {object} seen @param {string} idempotencyKey */
  const send = (command, seen, idempotencyKey) =>
    api.command(channel, command, seen, idempotencyKey).finally(refresh);
  const promote = () =>
    confirm({
      title: `Promote version ${version} of ${channel}?`,
      consequence: next
        ? `This wave passes without waiting for its gate or bake, and the wave ${next.wave} gets the version.`
        : "The last wave passes without waiting for its gate or bake, and the rollout ends.",
      details: hasFailures && [
        notice(
          "bad",
          h(
            "span",
            { class: "said" },
            failed > 0
              ? `${plural(failed, "edge")} rejected this version or went away.`
              : rollout.reason,
          ),
        ),
        rollout.reasons.length > 0 && reasonList(rollout.reasons.slice(0, NAMED_REASONS)),
      ],
      verb: hasFailures ? "Promote anyway" : "Promote",
      danger: hasFailures,
      act: (_, idempotencyKey) =>
        send("rollout/promote", { version, wave, state, failed }, idempotencyKey),
    });
  const abort = () =>
    confirm({
      title: `Abort version ${version} of ${channel}?`,
      consequence:
        "The earlier content is published as the next version, and every edge returns to it.",
      verb: "Abort and roll back",
      danger: true,
      act: (_, idempotencyKey) => send("rollout/abort", { version, wave }, idempotencyKey),
    });
  return [
    h("button", { type: "button", class: "primary", onclick: promote }, "Promote"),
    h("button", { type: "button", onclick: abort }, "Abort"),
  ];
}
