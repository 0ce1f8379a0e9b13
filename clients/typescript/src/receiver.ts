import type { PartialBlob } from "./blobs/blob.js";
import type { Downloads } from "./blobs/downloads.js";
import { fetchBlobs } from "./blobs/fetch.js";
import { build, heldWithDigest, type Build, type Stock } from "./build.js";
import { Content } from "./content.js";
import { DeltafanError } from "./error.js";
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
  /** The newest position that the edge was told of since. */
  newest: SignedPosition;
  snapshot: boolean;
}

const NO_BLOB_RETRY_MS = 1000;

/** Turns one channel's updates into verified content, and knows where the edge stands. */
export class Receiver {
  held: Held | undefined;
  upstream: Upstream | undefined;
  /** A relay has said that nothing was published yet, so all that follows is new. */
  sawNoVersion = false;

  readonly #channel: string;
  readonly #listener: Listener;
  readonly #downloads: Downloads;
  #stock: Stock;
  #wantsSnapshot = false;
  #pending: Pending | undefined;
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

  resume(): Resume {
    if (!this.held) return { version: 0 };
    return { ...positionOf(this.held), snapshot: this.#wantsSnapshot || undefined };
  }

  /** Polling from the own version would bring a pending update again and again. */
  nextPoll(): Resume {
    return this.#pending?.newest ?? this.resume();
  }

  askForSnapshot(): void {
    this.#wantsSnapshot = true;
    this.upstream?.subscribeAgain();
  }

  /** Follows the edge's rule, and waits for no download. Throws if the relay cannot be trusted. */
  async receive(update: WireUpdate, key: CryptoKey, endpoint: Endpoint): Promise<void> {
    const step = (): Step => stepFor(this.held?.version ?? 0, update);
    if (update.from !== update.version && step() !== "repeat-answer") {
      await checkSignature([key], this.#channel, update);
      await checkDeletion(key, this.#channel, update);
      endpoint.signal.throwIfAborted();
    }
    // A download may have ended during those checks, so the rule is asked again.
    if (step() === "repeat-answer") this.#listener.repeatAnswer();
    if (this.#pending) {
      this.#passOver(update, this.#pending);
    } else if (step() === "subscribe-again") {
      this.upstream?.subscribeAgain();
    } else if (step() === "take") {
      this.#advance({
        update,
        build: build(update, this.#stock, endpoint.maxUpdateBytes),
        missing: [],
        newest: positionOf(update),
        snapshot: update.from === 0,
      });
    }
  }

  take(held: Held, snapshot: boolean): void {
    if (snapshot || held.version !== this.held?.version) this.#wantsSnapshot = false;
    const { own, previous, blobs } = this.#stock;
    const before = own.digest === held.digest ? previous : own;
    // What came before a snapshot may have been erased.
    this.#stock = {
      own: held.content,
      previous: held.deleted || snapshot ? Content.empty : before,
      blobs,
    };
    blobs.clear();
    this.#downloads.save();
    this.held = held;
    this.upstream?.tookUpdate();
    this.#listener.onTaken(held.version, snapshot);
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
      this.#download = this.#pending = undefined;
      this.#advance(pending);
    } catch (cause) {
      if (signal.aborted) return;
      const error = DeltafanError.from(cause, "disconnected", this.#channel);
      if (error.code !== "stalled") this.#drop();
      if (error.code === "no_blob") upstream.subscribeAgain(NO_BLOB_RETRY_MS);
      else endpoint.fail(error);
    }
  }

  #advance(pending: Pending): void {
    const { update, newest, snapshot } = pending;
    const next = pending.build.next();
    if (!next.done) {
      pending.missing = next.value;
      this.#pending = pending;
      this.#downloads.save();
      this.continueDownload();
    } else if (next.value) {
      this.take({ ...positionOf(update), deleted: update.deleted, content: next.value }, snapshot);
      if (newest.version > update.version) this.upstream?.subscribeAgain();
    } else if (update.from === 0) {
      const message = `the snapshot of ${this.#channel} does not match its digest`;
      throw new DeltafanError("bad_digest", message, { channel: this.#channel });
    } else {
      this.askForSnapshot();
    }
  }

  /** Starting over with each newer update might never end, so only a free one replaces `pending`. */
  #passOver(update: WireUpdate, pending: Pending): void {
    if (update.from === update.version) {
      this.upstream?.send({ type: "receiving" });
      return;
    }
    // A snapshot may be the repair after an audit, which the handler must still get.
    pending.snapshot ||= update.from === 0;
    if (update.version <= pending.update.version) return;
    if (heldWithDigest(this.#stock, update.digest)) {
      this.#drop();
      this.upstream?.subscribeAgain();
    } else if (update.version > pending.newest.version) {
      pending.newest = positionOf(update);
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
