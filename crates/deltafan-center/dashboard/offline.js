/** Keeps a copy of the dashboard's own files, from which `worker.js` serves a reload during an outage. */

const WORKER = "dashboard-worker.js";

/** @typedef {{ createPolicy(name: string, rules: object): { createScriptURL(url: string): string } }} TrustedTypes */

/** Browsers allow service workers only over HTTPS and on loopback. Elsewhere this does nothing. */
export async function keepFilesForOutages() {
  if (!("serviceWorker" in navigator)) return;
  const { trustedTypes } = /** @type {{ trustedTypes?: TrustedTypes }} */ (globalThis);
  const policy = trustedTypes?.createPolicy("worker", { createScriptURL: () => WORKER });
  const { scope } = await navigator.serviceWorker.register(policy?.createScriptURL("") ?? WORKER);
  /** @type {unknown} */
  const files = await (await fetch("dashboard/files.json")).json();
  // This stores all of them or none, so the copy never mixes two releases.
  await (await caches.open(scope)).addAll(["./", .../** @type {string[]} */ (files)]);
}
