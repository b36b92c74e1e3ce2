// The latest requests, each with its id, its error and where its time went.

/** @import { Ended } from "./api.js" */
/** @import { Column } from "./dom.js" */
import { badge, make, show, table } from "./dom.js";
import * as format from "./format.js";

/** @type {Column<Ended>[]} */
const COLUMNS = [
  ["Time", (request) => new Date(request.started).toLocaleTimeString()],
  ["Client", (request) => request.client, "name"],
  ["Tag", (request) => request.tag, "name"],
  ["Answered by", (request) => request.vm, "name"],
  ["Outcome", (request) => badge(request.outcome)],
  ["Input", (request) => format.count(request.input_tokens), "number"],
  ["Output", (request) => format.count(request.output_tokens), "number"],
  ["First token", (request) => format.time(request.first_token_ms), "number"],
  ["Duration", (request) => format.time(request.duration_ms), "number"],
];

/** @param {Ended[]} recent oldest first */
export function showRecent(recent) {
  const ifEmpty = "No request has ended since the gateway started.";
  show("recent", table(COLUMNS, [...recent].reverse(), ifEmpty, notes));
}

/** @param {Ended} request */
function notes(request) {
  const { id, status, error, cause } = request;
  const times = Object.entries({
    queue: request.queue_ms,
    start: request.start_ms,
    prompt: request.prompt_ms,
    decode: request.decode_ms,
  }).flatMap(([part, ms]) => (ms === null ? [] : [`${part} ${format.time(ms)}`]));
  return [
    make("p", "facts", make("code", "", id), ...times.map((time) => make("span", "", time))),
    ...(error ? [make("p", "bad", `${status} ${error}`)] : []),
    ...(cause ? [make("p", "log", cause)] : []),
  ];
}
