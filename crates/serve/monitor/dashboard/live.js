// What is happening now: speeds, first-token times and VMs.

/** @import { FirstToken, State, Vm } from "./api.js" */
/** @import { Column } from "./dom.js" */
import { area, dots } from "./chart.js";
import { badge, make, show, table } from "./dom.js";
import * as format from "./format.js";

const HISTORY_MS = 120e3;
const SHORTEST_MS = 10e3;

/** For each VM, so much a second. @typedef {Map<string, number>} Rates */

/** @type {State | undefined} */
let before;
/** @type {{ms: number, tokens: number, bytes: number}[]} */
let history = [];

/** @param {State} state @returns {[string, number][]} */
const tokensMade = (state) => Object.entries(state.produced);

/** @param {State} state @returns {[string, number][]} */
const bytesRead = (state) =>
  state.vms.flatMap((vm) => (vm.bytes_read === null ? [] : [[vm.name, vm.bytes_read]]));

/** @param {State} state @param {(state: State) => [string, number][]} counters @returns {Rates} */
function rates(state, counters) {
  const earlier = new Map(counters(before ?? state));
  const seconds = Math.max(state.now_ms - (before?.now_ms ?? 0), 1) / 1e3;
  return new Map(
    counters(state).map(([name, count]) => {
      const last = earlier.get(name) ?? 0;
      // A counter that has gone down began again, with its VM or the gateway.
      return [name, (count < last ? count : count - last) / seconds];
    }),
  );
}

/** @param {Rates} each */
const total = (each) => [...each.values()].reduce((sum, rate) => sum + rate, 0);

/** @param {string} text */
const unit = (text) => make("small", "", ` ${text}`);

/** @param {State} state */
export function showLive(state) {
  const [tokens, bytes] = [rates(state, tokensMade), rates(state, bytesRead)];
  history = history.filter(({ ms }) => ms > state.now_ms - HISTORY_MS);
  if (before) history.push({ ms: state.now_ms, tokens: total(tokens), bytes: total(bytes) });
  before = state;

  // The charts fill their width from the start, and then take in more and more time.
  const span = Math.max(state.now_ms - (history[0]?.ms ?? state.now_ms), SHORTEST_MS);
  for (const id of ["speed-span", "bandwidth-span"]) show(id, `last ${Math.round(span / 1e3)} s`);
  /** @param {"tokens" | "bytes"} what */
  const points = (what) =>
    history.map((then) => ({ at: 1 - (state.now_ms - then.ms) / span, value: then[what] }));
  const isMetered = bytes.size > 0 || !state.vms.some((vm) => vm.state === "running");
  show("speed", format.speed(total(tokens)), unit("tok/s"));
  area("speed-chart", points("tokens"), 10, format.speed);
  show("bandwidth", format.gigabytes(isMetered ? total(bytes) : null), unit("GB/s"));
  area("bandwidth-chart", points("bytes"), 1e9, format.gigabytes);
  showLatency(state.first_tokens);
  showVms(state.vms, tokens, bytes);
}

/** @param {FirstToken[]} times */
function showLatency(times) {
  const points = times.map(({ ms, client, vm, remote }) => ({
    value: ms,
    title: `${format.time(ms)}: ${client} on ${vm}`,
    className: remote ? "remote" : "",
  }));
  const sorted = points.map(({ value }) => value).sort((a, b) => a - b);
  /** @param {number} percent */
  const rank = (percent) => format.time(sorted[Math.ceil((sorted.length * percent) / 100) - 1]);
  const rings = times.some(({ remote }) => remote) ? ", remotes as rings" : "";
  show("latency", rank(50), unit("p50"), rank(95), unit("p95"));
  show("latency-count", points.length > 1 ? `last ${points.length} requests${rings}` : "");
  dots("latency-chart", points, 100, format.time);
}

/** @param {Vm[]} vms @param {Rates} tokens @param {Rates} bytes */
function showVms(vms, tokens, bytes) {
  /** @type {Column<Vm>[]} */
  const columns = [
    ["Name", (vm) => vm.name, "name"],
    ["State", (vm) => badge(vm.state)],
    ["Driver", (vm) => (vm.accel === "none" ? (vm.driver ?? "") : `${vm.driver}, ${vm.accel}`)],
    ["Active", (vm) => format.count(vm.active), "number"],
    ["Queued", (vm) => format.count(vm.queued), "number"],
    ["tok/s", (vm) => format.speed(tokens.get(vm.name) ?? 0), "number"],
    ["GB/s", (vm) => format.gigabytes(bytes.get(vm.name)), "number"],
    ["Guest memory", (vm) => format.memory(vm.guest_memory_bytes), "number"],
    ["Device time", (vm) => format.seconds(vm.device_seconds), "number"],
  ];
  /** @param {Vm} vm */
  const notes = (vm) => (vm.error ? [make("p", "bad", vm.error)] : []);
  const ifEmpty = "No VM is running. One starts when a request names its model.";
  show("vms", table(columns, vms, ifEmpty, notes));
}
