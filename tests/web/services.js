// A real nginx and a real PostgreSQL, each confined to a temporary directory.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { createHash, X509Certificate } from "node:crypto";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { chown, readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { defer, eventually, temporaryDirectory } from "./fleet.js";

const run = promisify(execFile);
const isRoot = process.getuid() === 0;
/** Neither program can pick a port, so they get a loopback address that no other test process has. */
const HOST = `127.${128 + (process.pid >> 16)}.${(process.pid >> 8) & 255}.${process.pid & 255}`;
let nextPort = 18_000;

/** Runs a program until the test ends, and waits until `isUp` stops throwing. */
async function serve(t, [program, ...flags], { signal, isUp, ...options }) {
  const server = spawn(program, flags, { ...options, stdio: ["ignore", "ignore", "pipe"] });
  let log = "";
  server.stderr.on("data", (chunk) => (log += chunk));
  defer(t, () => server.kill(signal) && once(server, "exit"));
  await eventually(isUp).catch((cause) => assert.fail(`${program}: ${cause}\n${log}`));
}

/** Starts nginx with `directives` in its one server, and gives its address. */
export async function startNginx(t, directives, certificate) {
  const directory = await temporaryDirectory(t);
  const address = `${HOST}:${nextPort++}`;
  const tls =
    certificate &&
    `ssl; ssl_certificate ${certificate.cert}; ssl_certificate_key ${certificate.key}`;
  const paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(
    (kind) => `${kind}_temp_path ${kind};`,
  );
  await writeFile(
    join(directory, "nginx.conf"),
    `${isRoot ? "user root;" : ""} daemon off; pid nginx.pid; error_log stderr; events {}
     http { access_log off; ${paths.join(" ")} server { listen ${address} ${tls ?? ""}; ${directives} } }`,
  );
  // Debian keeps nginx outside an ordinary user's PATH.
  const program = existsSync("/usr/sbin/nginx") ? "/usr/sbin/nginx" : "nginx";
  await serve(t, [program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"], {
    signal: "SIGTERM",
    // It writes this once it listens.
    isUp: () => readFile(join(directory, "nginx.pid")),
  });
  return `${certificate ? "https" : "http"}://${address}`;
}

/** Starts PostgreSQL, and gives the URL of a database. */
export async function startPostgres(t) {
  const cwd = await temporaryDirectory(t);
  const releases = (await readdir("/usr/lib/postgresql"))
    .sort()
    .map((release) => `/usr/lib/postgresql/${release}/bin`);
  const bin = releases.findLast((directory) => existsSync(join(directory, "initdb")));
  // PostgreSQL refuses to run as root, so root runs it as the user that the package made.
  const id = async (flag) =>
    isRoot ? Number((await run("id", [flag, "postgres"])).stdout) : undefined;
  const options = { cwd, env: {}, uid: await id("-u"), gid: await id("-g") };
  if (isRoot) await chown(cwd, options.uid, options.gid);
  const layout = ["--no-sync", "--no-locale", "--encoding=UTF8", "--wal-segsize=1"];
  await run(join(bin, "initdb"), [...layout, "--username=deltafan", "data"], options);
  await writeFile(join(cwd, "data/pg_hba.conf"), "host all all 127.0.0.0/8 trust\n");
  const address = ["-h", HOST, "-p", String(nextPort++)];
  const settings = ["fsync=off", "shared_buffers=16MB", "dynamic_shared_memory_type=mmap"].flatMap(
    (setting) => ["-c", setting],
  );
  await serve(t, [join(bin, "postgres"), "-D", "data", "-k", cwd, ...address, ...settings], {
    ...options,
    signal: "SIGQUIT",
    isUp: () => run(join(bin, "pg_isready"), [...address, "-U", "deltafan", "-d", "postgres"]),
  });
  return `postgres://deltafan@${HOST}:${address[3]}/postgres?sslmode=disable`;
}

/** PEM files for this process's loopback addresses, and the `fingerprint` by which Chromium can trust them. */
export async function makeCertificate(t) {
  const directory = await temporaryDirectory(t);
  const [cert, key] = ["cert.pem", "key.pem"].map((name) => join(directory, name));
  await run("openssl", [
    ...["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"],
    ...["-subj", "/CN=deltafan", "-addext", "basicConstraints=CA:FALSE"],
    ...["-addext", `subjectAltName=IP:127.0.0.1,IP:${HOST}`],
    ...["-out", cert, "-keyout", key],
  ]);
  const publicKey = new X509Certificate(await readFile(cert)).publicKey.export({
    type: "spki",
    format: "der",
  });
  return { cert, key, fingerprint: createHash("sha256").update(publicKey).digest("base64") };
}
