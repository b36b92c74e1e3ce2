// The box to try a prompt. Its requests are limited and accounted like any other.

import { call, reason } from "./api.js";
import { find, part } from "./dom.js";
import * as format from "./format.js";
import { target } from "./target.js";

const MAX_TOKENS = 512;

/**
 * @typedef {{content?: string, reasoning_content?: string}} Delta
 *
 * @typedef {object} Chunk
 * @property {{message: string}} [error]
 * @property {{delta?: Delta, finish_reason?: ?string}[]} [choices]
 * @property {{completion_tokens: number}} [usage]
 */

const form = find("try", HTMLFormElement);
const prompt = find("prompt", HTMLTextAreaElement);
const [answer, verdict, send] = [part("answer"), part("verdict"), part("send")];

/** @type {AbortController | undefined} */
let running;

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
    const { cut, figures } = await ask(running.signal);
    verdict.className = cut ? "cut" : "";
    verdict.textContent = cut ? `${cut}. ${figures}` : figures;
  } catch (error) {
    verdict.className = running.signal.aborted ? "" : "bad";
    verdict.textContent = running.signal.aborted ? "Stopped" : reason(error);
  }
  running = undefined;
  send.textContent = "Send";
});

/**
 * Shows the answer as it comes. Returns how fast it came, and why it is not whole.
 * @param {AbortSignal} signal
 */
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
  let [first, tokens, finish] = [0, 0, ""];
  for await (const chunk of chunks(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const delta = chunk.choices?.[0]?.delta;
    const text = delta?.content || delta?.reasoning_content;
    tokens = chunk.usage?.completion_tokens ?? tokens;
    finish = chunk.choices?.[0]?.finish_reason ?? finish;
    if (!text) continue;
    first ||= performance.now();
    verdict.textContent = "";
    answer.append(text);
    answer.scrollTop = answer.scrollHeight;
  }
  const speed = first && tokens > 1 ? ((tokens - 1) * 1e3) / (performance.now() - first) : null;
  const wait = format.time(first ? first - started : null);
  const figures = `${tokens} tokens · ${format.speed(speed)} tok/s · first after ${wait}`;
  return { cut: whyCut(finish, tokens), figures };
}

/**
 * Why an answer is not whole. Empty if it is.
 * @param {string} finish the stream's `finish_reason`, if it gave one
 * @param {number} tokens
 */
function whyCut(finish, tokens) {
  if (finish === "stop") return "";
  if (finish === "") return "Cut off: the stream ended before the answer did";
  if (finish !== "length") return `Cut off: ${finish}`;
  if (tokens >= MAX_TOKENS) return `Cut off: this box asks for at most ${MAX_TOKENS} tokens`;
  return "Cut off: the context is full, or the target has a limit of its own";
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
