// Sums from the ledger.

/** @import { Figures, State, Usage } from "./api.js" */
/** @import { Column } from "./dom.js" */
import { get, reason } from "./api.js";
import { find, make, show, table } from "./dom.js";
import * as format from "./format.js";

/** A read of a large ledger takes a core from the models, so it gets this share of the time. */
const DUTY = 0.1;
const STALE_MS = 60e3;

const [by, since] = [find("by", HTMLSelectElement), find("since", HTMLSelectElement)];
let shown = { news: "", at: 0 };
let notBefore = 0;
let latestRead = 0;

by.addEventListener("change", read);
since.addEventListener("change", read);

/** Reads the ledger again if it may have changed. @param {State} state */
export function followUsage(state) {
  const [news, now] = [
    JSON.stringify([state.sees_all, state.ledger, state.recent.at(-1)]),
    Date.now(),
  ];
  if (now < notBefore || (news === shown.news && now < shown.at + STALE_MS)) return;
  shown = { news, at: now };
  read();
}

async function read() {
  const [started, thisRead, name] = [Date.now(), ++latestRead, by.value];
  notBefore = Infinity;
  /** @type {Usage | string} */
  const usage = await get(`dashboard/usage?by=${name}&since=${since.value}`).catch(reason);
  if (thisRead !== latestRead) return;
  notBefore = started + Math.min((Date.now() - started) / DUTY, STALE_MS);
  if (typeof usage === "string") {
    shown.news = "";
    show("usage", make("p", "cause", usage));
  } else {
    showUsage(usage, name);
  }
}

/** @param {Figures} figures */
const tokens = (figures) => figures.input_tokens + figures.output_tokens;

/** The refused and the failed requests, as in `nearmetal usage`. @param {Figures} figures */
function errors({ refused, failed }) {
  const node = make("span", refused + failed ? "bad" : "", format.count(refused + failed));
  node.title = `${format.count(refused)} refused, ${format.count(failed)} failed`;
  return node;
}

/** @param {Usage} usage @param {string} name */
function showUsage({ groups, more, total }, name) {
  /** @param {number} count */
  const bar = (count) => {
    const node = make("span", "");
    node.style.width = `${(100 * count) / Math.max(tokens(total), 1)}%`;
    return node;
  };
  /** @type {Column<Usage["groups"][0]>[]} */
  const columns = [
    ["Name", (group) => group[name] ?? "", "name"],
    ["Tokens", (of) => make("div", "share", bar(of.input_tokens), bar(of.output_tokens))],
    ["Requests", (group) => format.count(group.requests), "number"],
    ["Errors", errors, "number"],
    ["Input", (group) => format.count(group.input_tokens), "number"],
    ["Hit rate", (group) => format.percent(group.hit_rate), "number"],
    ["Output", (group) => format.count(group.output_tokens), "number"],
    ["Device", (group) => format.seconds(group.device_seconds), "number"],
    ["First p50", (group) => format.time(group.first_token_p50_ms), "number"],
    ["First p95", (group) => format.time(group.first_token_p95_ms), "number"],
  ];
  const rest = more ? [make("p", "empty", `${more} more are in \`nearmetal usage\`.`)] : [];
  show("usage", table(columns, groups, "There were no requests in this period."), ...rest);
  show("usage-total", `${format.count(tokens(total))} tokens in all`);
}
