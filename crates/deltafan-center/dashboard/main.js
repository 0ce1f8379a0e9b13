/** The frame around the pages: signing in and out, navigation, search and the theme. */
/** @import { Session } from "./session.js" */
import { messageOf } from "./api.js";
import { byId } from "./dom.js";
import { Draft } from "./draft.js";
import { hideOutage, LivePage } from "./live.js";
import { keepFilesForOutages } from "./offline.js";
import { signInPage } from "./pages/sign-in.js";
import { currentRoute, href } from "./route.js";
import { endSession, resumeSession, signIn, takeTokenFromAddress } from "./session.js";
import { clearStorage } from "./storage.js";
import { updateAges } from "./widgets/basics.js";
import { closeQuestion } from "./widgets/confirm.js";

const THEME_NAME = "deltafan.theme";
const search = /** @type {HTMLInputElement} */ (byId("search"));
/** @type {LivePage | undefined} */
let page;

/** @param {string} token */
async function enter(token) {
  open(await signIn(token));
}

/** @param {Session} session */
function open(session) {
  page?.pause();
  // The previous session's page may show a secret, so it is removed at once.
  byId("main").replaceChildren();
  Draft.handTo(session.author);
  page = new LivePage(session, leave);
  byId("who").textContent =
    session.name && session.name !== session.role
      ? `${session.name} · ${session.role}`
      : session.role;
  document.body.classList.add("signed-in");
  showRoute();
}

/** @param {string} [reason] */
function showSignIn(reason) {
  page?.pause();
  page = undefined;
  hideOutage();
  document.querySelector("dialog")?.close();
  document.body.classList.remove("signed-in");
  document.title = "Sign in · deltafan";
  byId("main").replaceChildren(signInPage(enter, Draft.author(), reason));
  byId("token").focus();
}

/** @param {string} [reason] */
function leave(reason) {
  endSession();
  showSignIn(reason);
}

/** @param {string} token */
function enterOrAsk(token) {
  enter(token).catch((/** @type {unknown} */ thrown) => showSignIn(messageOf(thrown)));
}

function showRoute() {
  closeQuestion();
  const section = href(currentRoute().path.slice(0, 1));
  for (const link of byId("sections").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === section ? "page" : null;
  }
  page?.refresh();
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
  // Choosing the system's theme goes back to following it.
  if (dataset.theme === system) localStorage.removeItem(THEME_NAME);
  else localStorage.setItem(THEME_NAME, dataset.theme);
}

addEventListener("hashchange", () => {
  const token = takeTokenFromAddress();
  if (token === null) showRoute();
  else enterOrAsk(token);
});
addEventListener("keydown", (event) => {
  const typing = event.target instanceof Element && event.target.matches("input, textarea, select");
  if (event.key !== "/" || typing || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});
document.addEventListener("visibilitychange", () => {
  if (document.hidden) page?.save();
  else page?.wake();
});
addEventListener("pagehide", () => page?.save());
addEventListener("beforeunload", (event) => {
  if (Draft.wouldBeLostByReload()) event.preventDefault();
});
setInterval(updateAges, 1000);
byId("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href(["search"], { q: search.value.trim() });
  byId("main").focus();
});
byId("skip").addEventListener("click", () => byId("main").focus());
byId("theme").addEventListener("click", toggleTheme);
byId("sign-out").addEventListener("click", () => {
  Draft.forgetAll();
  clearStorage();
  showSignIn();
});

const theme = localStorage.getItem(THEME_NAME);
if (theme) document.documentElement.dataset.theme = theme;

const token = takeTokenFromAddress();
const session = resumeSession();
if (token !== null) enterOrAsk(token);
else if (session) open(session);
else showSignIn();

// This fails during an outage. The copy from before the outage then stays.
keepFilesForOutages().catch(() => undefined);
