/** A rollout's waves, and the buttons that promote or abort it. */
/** @import { Rollout, RolloutState, WaveProgress } from "../api-types.js" */
/** @import { Context } from "../live.js" */
import { h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { href } from "../route.js";
import { bar, leftNote } from "./bar.js";
import { badge, card, edgeLink, muted, notice } from "./basics.js";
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
    sleepersNotice(rollout.waves[rollout.wave]),
    h(
      "ol",
      { class: "waves" },
      rollout.waves.map((wave, index) => waveItem(rollout, wave, index)),
    ),
  );
}

/** @param {WaveProgress | undefined} progress */
function sleepersNotice(progress) {
  if (progress?.waits_for_new_edges) {
    return notice(
      "info",
      `The wave ${progress.wave} waits for new edges to take the place of those that vanished.`,
    );
  }
  if (!progress?.waiting_for?.length) return null;
  const { wave, asleep, waiting_for: named } = progress;
  return notice(
    "info",
    `The wave ${wave} waits for ${plural(asleep, "edge")} to wake or return:`,
    named.map(edgeLink),
    asleep > named.length && muted(`and ${count(asleep - named.length)} more`),
  );
}

/** @param {Rollout} rollout @param {WaveProgress} progress @param {number} index */
function waveItem(rollout, progress, index) {
  const { wave, edges, acked, failed, asleep, bake_left_seconds } = progress;
  const state = progress.aborted ? "aborted" : progress.state;
  const current = isUnderWay(rollout.state) && index === rollout.wave;
  const facts = [
    `${count(acked)} of ${plural(edges, "edge")} acked`,
    failed > 0 && ` · ${count(failed)} failed`,
    asleep > 0 && ` · ${count(asleep)} asleep`,
    progress.left > 0 && " · ",
    leftNote(progress),
  ];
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
  const failed = waves.reduce((sum, each) => sum + each.failed, 0);
  const hasFailures = failed > 0 || state === "paused";
  /** @param {"rollout/promote" | "rollout/abort"} command @param {object} seen @param {string} idempotencyKey */
  const send = (command, seen, idempotencyKey) =>
    api.command(channel, command, seen, idempotencyKey).finally(refresh);
  const promote = () =>
    confirm({
      title: `Promote version ${version} of ${channel}?`,
      consequence: [
        "This wave passes without waiting for its gate or bake. ",
        effectOfPromoting(rollout),
      ],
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

/**
 * Says which edges a promote would reach. They are not always those of the plan's next wave, since
 * a wave that adds nobody is skipped.
 * @param {Rollout} rollout
 */
function effectOfPromoting({ wave, waves, next_wave: next }) {
  if (next === null) return null;
  const opened = next.wave === null ? undefined : waves[next.wave];
  const step = opened ? `The wave ${opened.wave} opens` : "The rollout ends";
  const extent = next.admits_everyone ? ", after which no edge is held back" : "";
  const asleep = waves[wave]?.asleep ?? 0;
  const sleepers = `${plural(asleep, "sleeping edge")} of this wave will have it on waking, with no gate.`;
  return h(
    "strong",
    {},
    `${step}: the version goes to ${plural(next.edges, "more edge")}${extent}.`,
    asleep > 0 && ` ${sleepers}`,
  );
}
