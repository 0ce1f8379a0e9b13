/**
 * What an edge has heard of while downloads keep it behind the newest version, and when it gives up
 * a download for a newer one. The newer version may be a fix, so it should not wait. But an edge that
 * always started over would never finish while large versions come faster than its link carries them.
 */
import type { PartialBlob } from "./blobs/blob.js";
import type { SignedPosition, WireUpdate } from "./wire.js";

/** An edge starts over this often for a download of any size. */
const FREE_START_OVERS = 2;
/** An edge that has finished this many versions too late is on a link that cannot keep up. */
const OUTPACED_AFTER = 2;
/** The center may send one probe while a newer version is on its way to the relay. */
const PROBES_WITHOUT_THE_NEWEST = 2;
/** The most versions that are remembered, to recognize a rollback to one of them. */
const HEARD_LIMIT = 64;
/** What asking for the newest version costs, besides the reply's changes. */
const QUESTION_BYTES = 4096;

export type Choice = "same-download" | "start-over" | "finish";

/** It starts afresh whenever the edge has the newest version that it knows of. */
export class Lag {
  /** The edge has subscribed again to learn what the newest version would take, and has no reply. */
  isAsking = false;

  /** Oldest first. */
  readonly #heard: SignedPosition[] = [];
  #finishedLate = 0;
  #probes = 0;
  #startOvers = 0;
  #lastStartBytes = 0;
  #questionBudgetBytes = 0;

  get newest(): SignedPosition | undefined {
    return this.#heard.at(-1);
  }

  get newestVersion(): number {
    return this.newest?.version ?? 0;
  }

  /** The edge must make do with what it can finish, or it would never apply anything. */
  get isOutpaced(): boolean {
    return this.#finishedLate >= OUTPACED_AFTER;
  }

  get mayAsk(): boolean {
    return !this.isAsking && this.#questionBudgetBytes > 0;
  }

  /** Takes a position whose signature has been checked. */
  hear({ version, digest, sig }: SignedPosition): void {
    if (version <= this.newestVersion) return;
    if (this.#heard.length === HEARD_LIMIT) this.#heard.shift();
    this.#heard.push({ version, digest, sig });
    this.#probes = 0;
  }

  /** Whether some version before `version` had this digest. */
  heardBefore(version: number, digest: string): boolean {
    return this.#heard.some((heard) => heard.version < version && heard.digest === digest);
  }

  noteFinishedLate(): void {
    this.#finishedLate++;
  }

  /**
   * Notes a probe of the version that is withheld. Gives whether the newest will not come, as when
   * a restore has lost it, or the edge has moved out of its rollout.
   */
  noteProbe(): boolean {
    return ++this.#probes >= PROBES_WITHOUT_THE_NEWEST;
  }

  /** Questions may cost as much as the download does, so they at most double its time. */
  beginDownload(blobs: readonly PartialBlob[]): void {
    this.#questionBudgetBytes = sizeBytes(blobs);
  }

  noteReply({ pack, changes }: WireUpdate): void {
    let replyBytes = pack?.length ?? 0;
    for (const { key, value } of changes) replyBytes += key.length + (value?.length ?? 0);
    this.#questionBudgetBytes -= QUESTION_BYTES + replyBytes;
  }

  /** Decides between the blobs that are being fetched and those that a newer version needs. */
  choose(present: readonly PartialBlob[], newer: readonly PartialBlob[]): Choice {
    const unfinished = new Set(present.filter(({ isWhole }) => !isWhole));
    if (newer.every((blob) => unfinished.has(blob))) {
      return newer.length === unfinished.size ? "same-download" : "start-over";
    }
    // A size can be halved only so often, so some download is finished in the end.
    const newerBytes = sizeBytes(newer);
    if (this.#startOvers < FREE_START_OVERS || newerBytes <= this.#lastStartBytes / 2) {
      this.#startOvers++;
      this.#lastStartBytes = newerBytes;
      return "start-over";
    }
    // The relay has made that pack for nothing.
    if (newer.some(({ isPack }) => isPack)) this.#questionBudgetBytes -= newerBytes;
    return "finish";
  }
}

function sizeBytes(blobs: readonly PartialBlob[]): number {
  return blobs.reduce((sum, { bytes }) => sum + bytes.length, 0);
}
