// The box to try a prompt. Its requests are limited and accounted like any other.

import { call, get, reason } from "./api.js";
import { find, part } from "./dom.js";
import * as format from "./format.js";

const MAX_TOKENS = 512;

/**
 * @typedef {object} Chunk
 * @property {{message: string}} [error]
 * @property {{delta?: {content?: string, reasoning_content?: string}}[]} [choices]
 * @property {{completion_tokens: number}} [usage]
 */

const form = find("try", HTMLFormElement);
const prompt = find("prompt", HTMLTextAreaElement);
const target = find("target", HTMLSelectElement);
const [answer, verdict, send] = [part("answer"), part("verdict"), part("send")];

/** @type {AbortController | undefined} */
let running;

/** @param {string | undefined} preferred chosen if the user has not chosen */
export async function listTargets(preferred) {
  /** @type {{data: {id: string}[]}} */
  const { data } = await get("v1/models");
  const names = data.map(({ id }) => id);
  if (names.join("\n") === [...target.options].map(({ value }) => value).join("\n")) return;
  const chosen = target.value || preferred;
  target.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  answer.textContent = "";
  verdict.className = "";
  verdict.textContent = "Waiting for the first token…";
  send.textContent = "Stop";
  try {
    verdict.textContent = await ask(running.signal);
  } catch (error) {
    verdict.className = running.signal.aborted ? "" : "bad";
    verdict.textContent = running.signal.aborted ? "Stopped" : reason(error);
  }
  running = undefined;
  send.textContent = "Send";
});

/** Shows the answer as it comes, and returns how fast it came. @param {AbortSignal} signal */
async function ask(signal) {
  const started = performance.now();
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Nearmetal-Tag": "dashboard" },
    body: JSON.stringify({
      model: target.value,
      messages: [{ role: "user", content: prompt.value || prompt.placeholder }],
      max_tokens: MAX_TOKENS,
      stream: true,
      stream_options: { include_usage: true },
    }),
    signal,
  });
  let [first, tokens] = [0, 0];
  for await (const chunk of chunks(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const delta = chunk.choices?.[0]?.delta;
    const text = delta?.content || delta?.reasoning_content;
    tokens = chunk.usage?.completion_tokens ?? tokens;
    if (!text) continue;
    first ||= performance.now();
    verdict.textContent = "";
    answer.append(text);
    answer.scrollTop = answer.scrollHeight;
  }
  const speed = first && tokens > 1 ? ((tokens - 1) * 1e3) / (performance.now() - first) : null;
  const wait = format.time(first ? first - started : null);
  const count = tokens < MAX_TOKENS ? `${tokens} tokens` : `Cut at ${tokens} tokens`;
  return `${count} · ${format.speed(speed)} tok/s · first after ${wait}`;
}

/** @param {Response} response @returns {AsyncGenerator<Chunk>} */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; reader; ) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (/^data: ?\{/.test(line)) yield JSON.parse(line.slice("data:".length));
    }
  }
}
