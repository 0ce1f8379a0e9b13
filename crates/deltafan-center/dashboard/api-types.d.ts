/** The fields of the API's answers that the dashboard reads. `deltafan-api` defines them all. */

export type EdgeState = "acked" | "failed" | "pending" | "offline" | "held";
export type Presence = "steady" | "intermittent" | "ephemeral";
export type MessageOutcome = "ran" | "failed" | "expired" | "cancelled" | "unknown" | "pending";
export type RolloutState = "running" | "paused" | "done" | "rolled_back";

export interface TokenInfo {
  role: string;
  name: string | null;
}

export interface Counts extends Record<EdgeState, number> {
  total: number;
  expected: number;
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
  connected: boolean;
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
  duplicate_edges: number;
  relays: RelayInfo[];
}

export interface ChannelInfo {
  channel: string;
  version: number;
  digest: string;
  keys: number;
  bytes: number;
  kind: "state" | "messages";
  published_at: string;
  public: boolean;
  diverged: boolean;
  rollout: RolloutState | null;
  counts: Counts;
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
  /** After a wait that was not reached, the first of the expected edges that are away. */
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
  bake_left_seconds: number | null;
}

export interface Rollout {
  channel: string;
  version: number;
  state: RolloutState;
  wave: number;
  waves: WaveProgress[];
  reason: string | null;
  reasons: Reason[];
  plan: { bake: string; gate: number; on_failure: "rollback" | "pause" };
  rollback_version: number | null;
}

export interface VersionInfo {
  version: number;
  digest: string;
  published_at: string;
  author: string;
  message: string | null;
  cause: "publish" | "rollback" | "message" | "expiry" | "cancellation" | "recovery" | "deletion";
  changes: number;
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
  applied_digest: string | null;
}

export interface EdgeDetail extends EdgeIdentity {
  online: boolean;
  last_contact: string;
  channels: EdgeChannel[];
}

export interface EdgeSearch {
  edges: EdgeDetail[];
  next: string | null;
}

/** What `GET /v1/channels/{channel}/…` answers, by the rest of the path. */
export interface ChannelResources {
  "": ChannelInfo;
  "/status": Status;
  "/convergence": Convergence;
  "/why": Why;
  "/rollout": Rollout;
  "/versions": History;
  "/diff": Diff;
  "/edges": EdgeList;
}

/** What `GET /v1/…` answers, by the rest of the path. */
export interface Resources {
  whoami: TokenInfo;
  fleet: Fleet;
  status: PrefixStatus;
  channels: ChannelList;
  edges: EdgeSearch;
}
