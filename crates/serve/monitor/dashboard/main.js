// Asks the gateway for its state every second, and the user for a key when that takes one.

/** @import { State } from "./api.js" */
import { get, key, Refusal, reason } from "./api.js";
import { find, part, show } from "./dom.js";
import { showLive } from "./live.js";
import "./prompt.js";
import { showRecent } from "./recent.js";
import { listTargets, preselectTarget } from "./target.js";
import { followUsage } from "./usage.js";

const PERIOD_MS = 1000;
/** The list of targets is read from the disk, and seldom changes. */
const TICKS_FOR_TARGETS = 15;
const NOT_A_KEY = "That is not a key of this gateway. Each begins with nm-.";

const [login, changeKey] = [part("login"), part("change-key")];
const secret = find("key", HTMLInputElement);

/** Starts afresh, so that nothing of one key's is shown under another. @param {string} value */
function useKey(value) {
  key.set(value);
  location.reload();
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(secret.value);
});
changeKey.addEventListener("click", () => (key.get() ? useKey("") : askForKey("", true)));
part("no-key").addEventListener("click", () => useKey(""));

/** @param {string} why @param {boolean} isOptional whether the page also works without a key */
function askForKey(why, isOptional = false) {
  part("no-key").hidden = !isOptional;
  part("main").hidden = changeKey.hidden = true;
  login.hidden = false;
  for (const id of ["link", "who"]) show(id);
  show("login-error", why);
  secret.focus();
}

/** @param {"live" | "offline"} link @param {string} alarm */
function showLink(link, alarm) {
  part("link").className = `badge ${link}`;
  show("link", link);
  show("alarm", alarm);
  part("alarm").hidden = !alarm;
  document.body.classList.toggle("stale", link === "offline");
}

/** @param {State["ledger"]} ledger */
function ledgerAlarm({ error, waiting, lost }) {
  if (error) return `The ledger is not being written: ${error}. Requests waiting: ${waiting}.`;
  return lost ? `Requests that were lost while the ledger could not be written: ${lost}.` : "";
}

/** @param {number} tick */
async function update(tick) {
  /** @type {State} */
  const state = await get("dashboard/state");
  if (!login.hidden) return;
  // Where no key is needed, the gateway takes any other text for an SDK's placeholder.
  if (key.get() && !state.has_key) return askForKey(NOT_A_KEY, true);
  part("main").hidden = false;
  changeKey.hidden = state.sees_all && !key.get();
  show("change-key", key.get() ? "Forget key" : "Use a key");
  show("who", state.sees_all ? "All clients" : `Only ${state.client}`);
  showLink("live", ledgerAlarm(state.ledger));
  showLive(state);
  showRecent(state.recent);
  followUsage(state);
  if (tick % TICKS_FOR_TARGETS === 0) await listTargets();
  preselectTarget(state.vms);
}

for (let tick = 0; login.hidden; ) {
  try {
    if (!document.hidden) await update(tick++);
  } catch (error) {
    tick = 0;
    if (error instanceof Refusal && error.status === 401) askForKey(key.get() && error.message);
    else showLink("offline", `The gateway does not answer (${reason(error)}). Trying again.`);
  }
  await new Promise((wake) => setTimeout(wake, PERIOD_MS));
}
