// Starts the real center and relays for a test, and stops them after it.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as pause } from "node:timers/promises";
import { promisify } from "node:util";
import { Edge } from "@deltafan/client";

export const ROOT = resolve(import.meta.dirname, "../..");
export const BIN_DIR = resolve(ROOT, process.env.DELTAFAN_BIN_DIR ?? "target/debug");
export const PATIENCE_MS = 20_000;

/** Repeats `check` until it stops throwing, and gives its result. */
export async function eventually(check) {
  const deadline = performance.now() + PATIENCE_MS;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (performance.now() > deadline) throw error;
      await pause(25);
    }
  }
}

/** Runs `action` after the test, before whatever was deferred earlier. */
export function defer(t, action) {
  if (!deferred.has(t)) {
    deferred.set(t, []);
    t.after(async () => {
      for (const each of deferred.get(t).reverse()) await each();
    });
  }
  deferred.get(t).push(action);
}
const deferred = new WeakMap();

export async function temporaryDirectory(t) {
  const directory = await mkdtemp(join(tmpdir(), "deltafan-web-"));
  defer(t, () => rm(directory, { recursive: true }));
  return directory;
}

/** An edge's `storage`, with its `items` in reach. */
export function memoryStorage(items = new Map()) {
  return {
    items,
    getItem: async (name) => items.get(name),
    setItem: async (name, text) => items.set(name, text),
  };
}

/** A center or a relay. After a restart it listens where it did before. */
export class Server {
  addresses = { http: "127.0.0.1:0", quic: "127.0.0.1:0" };
  #binary;
  #flags;
  #process;

  constructor(t, binary, flags) {
    this.#binary = join(BIN_DIR, binary);
    this.#flags = flags;
    defer(t, () => this.stop());
  }

  get url() {
    return `http://${this.addresses.http}`;
  }

  /** Freezes it with `SIGSTOP`, or thaws it with `SIGCONT`. */
  signal(name) {
    this.#process.kill(name);
  }

  /** A relay's `center` and `link` can be changed for this run. */
  async start(changes = {}) {
    const flags = this.#flags({ ...this.addresses, ...changes });
    this.#process = spawn(this.#binary, [...flags, "--drain", "200ms"]);
    let log = "";
    this.#process.stderr.on("data", (chunk) => (log += chunk));
    const [line] = await Promise.race([
      once(createInterface(this.#process.stdout), "line"),
      once(this.#process, "close"),
    ]);
    assert.match(String(line), /listening/, log);
    for (const [, name, address] of line.matchAll(/(\w+)=(\S+)/g)) this.addresses[name] = address;
    return this;
  }

  ready() {
    return eventually(async () => assert.equal((await fetch(`${this.url}/readyz`)).status, 200));
  }

  async stop(signal = "SIGKILL") {
    if (this.#process?.kill(signal)) await once(this.#process, "exit");
  }
}

export class Fleet {
  relays = [];

  /** A center, and a ready relay in each of `regions`. */
  static async start(t, regions = ["eu"], centerFlags = []) {
    const fleet = new Fleet();
    fleet.t = t;
    fleet.directory = await temporaryDirectory(t);
    const data = join(fleet.directory, "center");
    const flags = ({ http, quic }) => [
      "--data",
      data,
      "--http",
      http,
      "--quic",
      quic,
      ...centerFlags,
    ];
    fleet.center = await new Server(t, "deltafan-center", flags).start();
    await fleet.center.ready();
    fleet.adminToken = (await readFile(join(data, "admin.token"), "utf8")).trim();
    fleet.edgeToken = await fleet.token({ role: "edge", channels: ["*"] });
    await writeFile(join(fleet.directory, "relay.token"), await fleet.token({ role: "relay" }));
    for (const region of regions) await fleet.addRelay(region);
    await Promise.all(fleet.relays.map((relay) => relay.ready()));
    return fleet;
  }

  async addRelay(region, ...flags) {
    const name = `${region}-${this.relays.length + 1}`;
    const data = join(this.directory, name);
    const relay = new Server(this.t, "deltafan-relay", ({ http, center, link }) => [
      ...["--data", data, "--listen", http, "--name", name, "--region", region, "--threads", "1"],
      ...(flags.includes("--center") ? [] : ["--center", center ?? this.center.addresses.quic]),
      ...(link ? ["--link", link] : []),
      ...["--token-file", join(this.directory, "relay.token"), ...flags],
    ]);
    this.relays.push(Object.assign(relay, { data }));
    return relay.start();
  }

  async call(method, path, body, token = this.adminToken) {
    const response = await fetch(`${this.center.url}/v1/${path}`, {
      method,
      headers: { authorization: `Bearer ${token}` },
      body: typeof body === "object" ? JSON.stringify(body) : body,
    });
    const text = await response.text();
    assert.ok(response.ok, `${method} ${path}: ${response.status} ${text}`);
    return JSON.parse(text);
  }

  get(path) {
    return this.call("GET", path);
  }

  /** A key's bytes, or null if the channel lacks it. */
  async value(channel, key) {
    const url = `${this.center.url}/v1/channels/${channel}/keys/${encodeURIComponent(key)}`;
    const response = await fetch(url, { headers: { authorization: `Bearer ${this.adminToken}` } });
    const body = Buffer.from(await response.arrayBuffer());
    assert.ok(response.ok || response.status === 404, String(body));
    return response.ok ? body : null;
  }

  /** Runs `deltafan` as the admin, and gives what it printed. Rejects unless it exits 0. */
  async cli(...words) {
    return (await this.run(...words)).stdout;
  }

  /** The same, with both `stdout` and `stderr`. */
  run(...words) {
    const env = { DELTAFAN_URL: this.center.url, DELTAFAN_TOKEN: this.adminToken };
    return promisify(execFile)(join(BIN_DIR, "deltafan"), words, { env, maxBuffer: 64 << 20 });
  }

  send(channel, body) {
    return this.call("POST", `channels/${channel}/messages`, body);
  }

  async token(request) {
    return (await this.call("POST", "tokens", request)).token;
  }

  /** Sets keys to text or a Buffer, or deletes them with null. */
  publish(channel, values, { token, ...options } = {}) {
    const changes = Object.entries(values).map(([key, value]) => {
      if (value === null) return { key, deleted: true };
      return typeof value === "string" ? { key, value } : { key, base64: value.toString("base64") };
    });
    return this.call("POST", `channels/${channel}/versions`, { changes, ...options }, token);
  }

  /** Waits until the answer to GET `path` has these fields. */
  becomes(path, fields) {
    return eventually(async () => {
      const answer = await this.get(path);
      assert.deepEqual(answer, { ...answer, ...fields });
      return answer;
    });
  }

  statusBecomes(channel, fields) {
    return this.becomes(`channels/${channel}/status`, fields);
  }

  /** The first relay's count of bytes sent to subscribers, once it has passed `floor`. */
  sentBytes(floor) {
    return eventually(async () => {
      const metrics = await (await fetch(`${this.relays[0].url}/metrics`)).text();
      const bytes = Number(/^deltafan_relay_sent_bytes_total\S* (\d+)/m.exec(metrics)[1]);
      assert.ok(bytes > floor, `${bytes} bytes`);
      return bytes;
    });
  }

  /** A stock client that acks `version` and then vanishes, with no goodbye. */
  async ackAndVanish(channel, version, edge, token = this.edgeToken) {
    const headers = { authorization: `Bearer ${token}` };
    const url = (path) => `${this.relays[0].url}/v1/channels/${channel}/${path}?edge=${edge}`;
    const connection = new AbortController();
    const stream = await fetch(url("events"), { headers, signal: connection.signal });
    // Holding the reader keeps the garbage collector from ending the stream early.
    const reader = stream.body.getReader();
    const body = JSON.stringify({ type: "ack", version });
    await eventually(async () => {
      await fetch(url("acks"), { method: "POST", headers, body });
      assert.equal((await this.get(`channels/${channel}/status?edge=${edge}`)).acked, 1);
    });
    await reader.cancel();
    connection.abort();
    await this.becomes(`edges/${edge}`, { online: false });
  }

  /** An edge that keeps the codes of its `errors` and the `routes` that it has used. */
  edge(options = {}) {
    const errors = [];
    const routes = [];
    const edge = new Edge({
      relays: this.relays.map(({ url }) => url),
      token: this.edgeToken,
      id: "edge-1",
      onError: ({ code }) => errors.push(code),
      onConnect: (route) => routes.push(route),
      ...options,
    });
    defer(this.t, () => edge.close());
    return Object.assign(edge, { errors, routes });
  }
}
