/** The frame around the pages: signing in and out, navigation, search and the theme. */
import { messageOf } from "./api.js";
import { byId } from "./dom.js";
import { LivePage, showOutage } from "./live.js";
import { signInPage } from "./pages/sign-in.js";
import { currentRoute, href } from "./route.js";
import { forgetToken, signIn, storedToken, takeTokenFromAddress } from "./session.js";

const THEME_NAME = "deltafan.theme";
const search = /** @type {HTMLInputElement} */ (byId("search"));
/** @type {LivePage | undefined} */
let page;

/** @param {string} token */
async function enter(token) {
  const session = await signIn(token);
  page?.pause();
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
  showOutage("");
  document.querySelector("dialog")?.close();
  document.body.classList.remove("signed-in");
  document.title = "Sign in · deltafan";
  byId("main").replaceChildren(signInPage(enter, reason));
  byId("token").focus();
}

/** @param {string} [reason] */
function leave(reason) {
  forgetToken();
  showSignIn(reason);
}

/** @param {string} token */
function enterOrAsk(token) {
  enter(token).catch((/** @type {unknown} */ thrown) => showSignIn(messageOf(thrown)));
}

function showRoute() {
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
  const typing = event.target instanceof HTMLInputElement;
  if (event.key !== "/" || typing || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
  search.select();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) page?.refresh();
});
byId("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href(["search"], { q: search.value.trim() });
  byId("main").focus();
});
byId("skip").addEventListener("click", () => byId("main").focus());
byId("theme").addEventListener("click", toggleTheme);
byId("sign-out").addEventListener("click", () => leave());

const theme = localStorage.getItem(THEME_NAME);
if (theme) document.documentElement.dataset.theme = theme;

const token = takeTokenFromAddress() ?? storedToken();
if (token === null) showSignIn();
else enterOrAsk(token);
