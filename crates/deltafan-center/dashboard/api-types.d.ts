/** The fields of the API's replies that the dashboard reads. `deltafan-api` defines them all. */

export type EdgeState = "acked" | "failed" | "pending" | "offline" | "held";
export type Presence = "steady" | "intermittent" | "ephemeral";
export type MessageOutcome = "ran" | "failed" | "expired" | "cancelled" | "unknown" | "pending";
export type RolloutState = "running" | "paused" | "done" | "rolled_back";

export interface TokenInfo {
  id: string;
  role: string;
  name: string | null;
}

export interface Counts extends Record<EdgeState, number> {
  total: number;
  expected: number;
  /** Edges that were on the list and have left it. They are not in `total`. */
  left: number;
  ack_rate: number | null;
  received?: number;
}

export interface Reason {
  reason: string;
  count: number;
  examples: string[];
}

export interface RelayInfo {
  relay: string;
  region: string;
  parent: string | null;
  release: string | null;
  connected: boolean;
  link: "quic" | "tcp" | null;
  edges: number;
  lag_seconds: number;
  last_contact: string;
}

export interface Fleet {
  center: { release: string; store: string; active_since: string };
  channels: number;
  channels_diverged: number;
  rollouts_running: number;
  edges_online: number;
  edges_offline: number;
  duplicate_edges: number;
  relays: RelayInfo[];
}

export interface ChannelInfo {
  channel: string;
  version: number;
  /** The digest and the size are null for a viewer. */
  digest: string | null;
  keys: number;
  bytes: number | null;
  secret: boolean;
  kind: "state" | "messages";
  published_at: string;
  public: boolean;
  diverged: boolean;
  locked: boolean;
  rollout: RolloutState | null;
  counts: Counts;
  /**
   * The dashboard sets this itself, since the API has no record of a deleted channel. See
   * `withChannel`.
   */
  deleted?: true;
}

export interface ChannelList {
  channels: ChannelInfo[];
  next: string | null;
}

export interface PrefixStatus extends Counts {
  channels: number;
  converged: number;
  lagging: (Counts & { channel: string; version: number })[];
  next: string | null;
}

export interface Status extends Counts {
  version: number;
  regions: (Counts & { region: string })[];
  reasons: Reason[];
  rolled_back: boolean;
  /** On a message channel, the message that the counts are about. */
  number?: number;
  outcomes?: Record<MessageOutcome, number>;
  /** After a wait that timed out, the ids of the first few expected edges that are away. */
  absent?: string[];
}

export interface Convergence {
  expected: number;
  points: { elapsed_ms: number; acked: number; failed: number }[];
}

export interface LagGroup {
  name: string;
  state: EdgeState;
  count: number;
  examples: string[];
}

export interface Why {
  lagging: number;
  by_relay: LagGroup[];
  by_label: LagGroup[];
  by_reason: LagGroup[];
}

export interface WaveProgress {
  wave: string;
  state: "waiting" | "running" | "baking" | "verifying" | "passed" | "skipped" | "failed";
  edges: number;
  acked: number;
  failed: number;
  left: number;
  asleep: number;
  /** The ids of the first few sleeping edges, if the wave waits for no others. */
  waiting_for?: string[];
  waits_for_new_edges: boolean;
  aborted: boolean;
  bake_left_seconds: number | null;
}

export interface Plan {
  waves: string[];
  bake: string;
  gate: number;
  on_failure: "rollback" | "pause";
}

export interface Settings {
  secret: boolean;
  rollout_policy: Plan | null;
  enforce_policy: boolean;
}

export interface KeyInfo {
  key: string;
  bytes: number;
  sha256: string;
}

export interface KeyList {
  version: number;
  keys: KeyInfo[];
  next: string | null;
}

export interface DryRun {
  diff: Diff;
  online: number;
  offline: number;
  waves: { wave: string; edges: number }[];
}

export interface MessageResults extends Record<MessageOutcome, number> {
  left: number;
  partial: boolean;
  edges: { edge: string; outcome: MessageOutcome; output: string | null }[];
  next: string | null;
}

export interface Rollout {
  channel: string;
  version: number;
  state: RolloutState;
  wave: number;
  waves: WaveProgress[];
  /** What a promote would do. `wave` is null if it would end the rollout. */
  next_wave: { wave: number | null; edges: number; admits_everyone: boolean } | null;
  reason: string | null;
  reasons: Reason[];
  plan: Plan;
  rollback_version: number | null;
}

export interface VersionInfo {
  version: number;
  digest: string | null;
  skipped_policy: boolean;
  published_at: string;
  author: string;
  message: string | null;
  cause:
    | "publish"
    | "rollback"
    | "message"
    | "expiry"
    | "cancellation"
    | "recovery"
    | "deletion"
    | "erasure";
  changes: number;
  empty: boolean;
  /** The number of the message that this version sent. */
  number: number | null;
  restored: number | null;
  rolled_back: boolean;
  counts: Counts;
  reasons: Reason[];
}

export interface History {
  versions: VersionInfo[];
  next: number | null;
}

export interface KeyDiff {
  key: string;
  change: "added" | "changed" | "deleted";
  old_bytes: number | null;
  new_bytes: number | null;
  text: string | null;
  hidden?: boolean;
}

export interface Diff {
  from: number;
  to: number;
  added: number;
  changed: number;
  deleted: number;
  keys: KeyDiff[];
  next: string | null;
}

interface EdgeIdentity {
  edge: string;
  region: string;
  relay: string;
  labels: Record<string, string>;
  only_receives: boolean;
  presence: Presence;
  duplicate: boolean;
}

interface EdgeAnswer {
  applied_version: number;
  reason: string | null;
  result: string | null;
  acked_at: string | null;
}

export interface EdgeList {
  edges: (EdgeIdentity & EdgeAnswer & { state: EdgeState })[];
  next: string | null;
}

export interface EdgeChannel extends EdgeAnswer {
  channel: string;
  /** `idle` while nothing is published on the channel. No status counts such an edge. */
  state: EdgeState | "idle";
  version: number;
  labels: Record<string, string>;
  applied_digest: string | null;
}

export interface EdgeDetail extends EdgeIdentity {
  release: string | null;
  online: boolean;
  last_contact: string;
  refusal: { reason: string; token: string; at: string } | null;
  channels: EdgeChannel[];
}

export interface EdgeSearch {
  edges: EdgeDetail[];
  next: string | null;
}

export interface CenterEvent {
  cursor: number;
  at: string;
  type: string;
  channel: string | null;
  version: number | null;
  count: number;
  text: string;
  details: { number?: number };
}

/** What `GET /v1/channels/{channel}/…` returns, by the rest of the path. */
export interface ChannelResources {
  "": ChannelInfo;
  "/settings": Settings;
  "/keys": KeyList;
  "/status": Status;
  "/convergence": Convergence;
  "/why": Why;
  "/rollout": Rollout;
  "/versions": History;
  "/diff": Diff;
  "/edges": EdgeList;
}

/** What `POST /v1/channels/{channel}/…` returns, by the rest of the path. */
export interface Commands {
  versions: object;
  "dry-run": DryRun;
  rollback: object;
  "rollout/promote": Rollout;
  "rollout/abort": Rollout;
  [cancel: `messages/${number}/cancel`]: object;
}

/** What `GET /v1/…` returns, by the rest of the path. */
export interface Resources {
  whoami: TokenInfo;
  fleet: Fleet;
  status: PrefixStatus;
  channels: ChannelList;
  edges: EdgeSearch;
  events: { events: CenterEvent[]; next: number; more: boolean };
}
