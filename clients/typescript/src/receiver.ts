import type { PartialBlob } from "./blobs/blob.js";
import type { Downloads } from "./blobs/downloads.js";
import { fetchBlobs } from "./blobs/fetch.js";
import { build, heldWithDigest, type Build, type Stock } from "./build.js";
import { Content } from "./content.js";
import { DeltafanError } from "./error.js";
import { Lag, type Choice } from "./lag.js";
import { stepFor, type Held, type Step } from "./rule.js";
import { checkDeletion, checkSignature } from "./signature.js";
import type { Endpoint } from "./transports/transport.js";
import type { Reply, Resume, SignedPosition, WireUpdate } from "./wire.js";

/** A channel's way to the relay, for as long as one connection lasts. */
export interface Upstream {
  readonly endpoint: Endpoint;
  /** By default after a delay that grows until `tookUpdate`. */
  subscribeAgain(delayMs?: number): void;
  tookUpdate(): void;
  /** Calls `onSent` as the reply leaves, which it never does if a newer one replaces it. */
  send(reply: Reply, onSent?: () => void): void;
}

interface Listener {
  onTaken(version: number, snapshot: boolean): void;
  repeatAnswer(): void;
}

/** An update whose content is not whole yet. It outlives connections. */
interface Pending {
  readonly update: WireUpdate;
  readonly build: Build;
  missing: readonly PartialBlob[];
  /** Its content, with stand-ins for the missing values. It is not known until its records are. */
  outline?: Content;
}

const NO_BLOB_RETRY_MS = 1000;

/** Turns one channel's updates into verified content, and knows where the edge stands. */
export class Receiver {
  /** The newest version that is fit for the handler. */
  held: Held | undefined;
  upstream: Upstream | undefined;

  readonly #channel: string;
  readonly #listener: Listener;
  readonly #downloads: Downloads;
  #stock: Stock;
  #wantsSnapshot = false;
  #pending: Pending | undefined;
  /** A version that is whole, and is not for the handler since a newer one was known by then. */
  #withheld: Held | undefined;
  #lag = new Lag();
  /** A snapshot has come since `held`. It may be the repair after an audit. */
  #sawSnapshot = false;
  #download: AbortController | undefined;

  constructor(channel: string, downloads: Downloads, listener: Listener) {
    this.#channel = channel;
    this.#downloads = downloads;
    this.#stock = { own: Content.empty, previous: Content.empty, blobs: downloads.blobs };
    this.#listener = listener;
  }

  get isDownloading(): boolean {
    return this.#download !== undefined;
  }

  /** The version that deltas start from. */
  get #own(): Held | undefined {
    return this.#withheld ?? this.held;
  }

  resume(): Resume {
    const own = this.#own;
    if (!own) return { version: 0 };
    return { ...positionOf(own), snapshot: this.#wantsSnapshot || undefined };
  }

  /** Polling from the own version would bring a pending update again and again. */
  nextPoll(): Resume {
    const { newest, isAsking } = this.#lag;
    return this.#pending && newest && !isAsking ? newest : this.resume();
  }

  /** Whether a version that is on its way replaces a change that `held` would make to `applied`. */
  isHeldWithdrawn(applied: Content): boolean {
    const outline = this.#lag.isOutpaced ? undefined : this.#pending?.outline;
    const newest = outline ?? this.#withheld?.content;
    const offered = this.held?.content;
    if (!newest || !offered) return false;
    return newest
      .changesSince(offered)
      .some(({ key }) => applied.withHash(key)?.hash !== offered.withHash(key)?.hash);
  }

  askForSnapshot(): void {
    this.#wantsSnapshot = true;
    this.#lag.isAsking = true;
    this.upstream?.subscribeAgain();
  }

  /** Follows the edge's rule, and waits for no download. Throws if the relay cannot be trusted. */
  async receive(update: WireUpdate, key: CryptoKey, endpoint: Endpoint): Promise<void> {
    const step = (): Step => stepFor(this.#own?.version ?? 0, update);
    const isProbe = update.from === update.version;
    if (!isProbe && step() !== "repeat-answer") {
      await checkSignature([key], this.#channel, update);
      await checkDeletion(key, this.#channel, update);
      endpoint.signal.throwIfAborted();
    }
    // A download may have ended during those checks, so the rule is asked again.
    if (step() === "repeat-answer") this.#listener.repeatAnswer();
    if (this.#pending && isProbe) {
      this.upstream?.send({ type: "receiving" });
    } else if (isProbe && this.#withheld?.version === update.version) {
      if (this.#lag.noteProbe()) this.stopWithholding();
    } else if (step() === "take") {
      this.#receiveFitting(update, endpoint.maxUpdateBytes);
    } else if (step() === "subscribe-again") {
      if (this.#pending) this.#hearOfNewer(update);
      else this.upstream?.subscribeAgain();
    }
  }

  /** Takes a version that is whole, and gives it to the handler unless a newer one is known. */
  take(held: Held, snapshot: boolean): void {
    if (snapshot || held.version !== this.#own?.version) this.#wantsSnapshot = false;
    const { own, previous, blobs } = this.#stock;
    const before = own.digest === held.digest || this.#withheld ? previous : own;
    // What came before a snapshot may have been erased.
    this.#stock = {
      own: held.content,
      previous: held.deleted || snapshot ? Content.empty : before,
      blobs,
    };
    blobs.clear();
    this.#downloads.save();
    this.upstream?.tookUpdate();
    if (held.version < this.#lag.newestVersion) {
      this.#withheld = held;
      this.#lag.noteFinishedLate();
      this.upstream?.subscribeAgain(0);
    } else {
      this.#lag = new Lag();
      this.#give(held);
    }
  }

  /** Gives up waiting for a newer version, if one is withheld for that and nothing is being fetched. */
  stopWithholding(): void {
    if (!this.#withheld || this.#pending) return;
    this.#lag = new Lag();
    this.#give(this.#withheld);
  }

  /** Fetches what a pending update lacks from the present relay, unless that is under way. */
  continueDownload(): void {
    if (!this.#pending || !this.upstream || this.#download) return;
    void this.#runDownload(this.#pending, this.upstream);
  }

  /** Keeps what has come. */
  pauseDownload(): void {
    this.#download?.abort();
    this.#download = undefined;
  }

  async #runDownload(pending: Pending, upstream: Upstream): Promise<void> {
    const { endpoint } = upstream;
    const { signal } = (this.#download = new AbortController());
    const onProgress = (): void => {
      this.#downloads.save();
    };
    try {
      await fetchBlobs({ endpoint, channel: this.#channel, signal, onProgress }, pending.missing);
      if (signal.aborted) return;
      // A newer update that needs the same blobs may have taken its place.
      const finished = this.#pending ?? pending;
      this.#download = this.#pending = undefined;
      this.#advance(finished);
    } catch (cause) {
      if (signal.aborted) return;
      const error = DeltafanError.from(cause, "disconnected", this.#channel);
      if (error.code !== "stalled") this.#drop();
      if (error.code === "no_blob") upstream.subscribeAgain(NO_BLOB_RETRY_MS);
      else endpoint.fail(error);
    }
  }

  #give(held: Held): void {
    const snapshot = this.#sawSnapshot;
    this.#sawSnapshot = false;
    this.#withheld = undefined;
    this.held = held;
    this.#listener.onTaken(held.version, snapshot);
  }

  /** Takes an update that starts from the own version, or from nothing. */
  #receiveFitting(update: WireUpdate, limitBytes: number): void {
    this.#lag.isAsking = false;
    this.#sawSnapshot ||= update.from === 0;
    if (this.#pending && update.version <= this.#pending.update.version) return;
    this.#hear(update);
    this.#lag.noteReply(update);

    let choice: Choice = "start-over";
    if (this.#pending) {
      // A build lets go of the blobs that it does not want, so this one works on a copy.
      const stock = { ...this.#stock, blobs: new Map(this.#stock.blobs) };
      const trial = build(update, stock, limitBytes).next();
      if (!trial.done) choice = this.#lag.choose(this.#pending.missing, trial.value);
    }
    if (choice === "finish") return;
    if (choice === "start-over") this.#drop();
    const pending: Pending = {
      update,
      build: build(update, this.#stock, limitBytes, (outline) => (pending.outline = outline)),
      missing: [],
    };
    this.#advance(pending);
  }

  /** Takes an update that starts from a version which the edge does not have yet. */
  #hearOfNewer(update: WireUpdate): void {
    if (update.version <= this.#lag.newestVersion) return;
    this.#hear(update);
    if (this.#pending && !this.#lag.mayAsk) return;
    // The relay then sends the difference from the own version to the newest.
    this.#lag.isAsking = true;
    this.upstream?.subscribeAgain(0);
  }

  #hear(update: WireUpdate): void {
    if (this.#isRolledBackBy(update)) {
      this.#drop();
      this.#lag = new Lag();
    }
    this.#lag.hear(update);
  }

  /** Whether `update` goes back to content from before the version being fetched or withheld. */
  #isRolledBackBy({ version, digest }: WireUpdate): boolean {
    const awaited = this.#pending?.update ?? this.#withheld;
    if (!awaited || digest === awaited.digest || version < this.#lag.newestVersion) return false;
    const isHeld = heldWithDigest(this.#stock, digest) !== undefined;
    return isHeld || this.#lag.heardBefore(awaited.version, digest);
  }

  #advance(pending: Pending): void {
    const { update } = pending;
    const next = pending.build.next();
    if (!next.done) {
      pending.missing = next.value;
      if (!this.#pending) this.#lag.beginDownload(pending.missing);
      this.#pending = pending;
      this.#downloads.save();
      this.continueDownload();
      if (this.#withheld && this.#lag.isOutpaced) this.#give(this.#withheld);
    } else if (next.value) {
      const held = { ...positionOf(update), deleted: update.deleted, content: next.value };
      this.take(held, update.from === 0);
    } else if (update.from === 0) {
      const message = `the snapshot of ${this.#channel} does not match its digest`;
      throw new DeltafanError("bad_digest", message, { channel: this.#channel });
    } else {
      this.askForSnapshot();
    }
  }

  #drop(): void {
    this.pauseDownload();
    this.#pending = undefined;
  }
}

function positionOf({ version, digest, sig }: SignedPosition): SignedPosition {
  return { version, digest, sig };
}
