// Requests to the gateway, with the user's key, and the types of what it answers.

/**
 * @typedef {object} Vm
 * @property {string} name
 * @property {string} state
 * @property {?string} driver
 * @property {string} accel
 * @property {number} active
 * @property {number} queued
 * @property {?number} guest_memory_bytes
 * @property {?number} device_seconds
 * @property {?number} bytes_read
 * @property {?string} error
 *
 * @typedef {object} Ended
 * @property {string} started
 * @property {string} id
 * @property {string} client
 * @property {string} tag
 * @property {string} vm
 * @property {number} status
 * @property {string} outcome
 * @property {string} error
 * @property {string} cause
 * @property {number} input_tokens
 * @property {number} output_tokens
 * @property {?number} first_token_ms
 * @property {number} duration_ms
 * @property {?number} queue_ms
 * @property {?number} start_ms
 * @property {?number} prompt_ms
 * @property {?number} decode_ms
 *
 * @typedef {{ms: number, client: string, vm: string, remote: boolean}} FirstToken
 *
 * @typedef {object} State
 * @property {number} now_ms
 * @property {string} client
 * @property {boolean} has_key
 * @property {boolean} sees_all
 * @property {Vm[]} vms
 * @property {Record<string, number>} produced
 * @property {Ended[]} recent
 * @property {FirstToken[]} first_tokens
 * @property {{waiting: number, lost: number, error: ?string}} ledger
 *
 * @typedef {object} Figures
 * @property {number} requests
 * @property {number} refused
 * @property {number} failed
 * @property {number} input_tokens
 * @property {number} output_tokens
 * @property {?number} device_seconds
 * @property {?number} hit_rate
 * @property {?number} first_token_p50_ms
 * @property {?number} first_token_p95_ms
 *
 * @typedef {{groups: (Figures & Record<string, string>)[], more: number, total: Figures}} Usage
 */

const STORED = "nearmetal-key";
const PATIENCE_MS = 15000;

export const key = {
  get: () => sessionStorage.getItem(STORED) ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(STORED, secret.trim()),
};

/** The gateway answered, and said no. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * Paths are relative, so that the page also works under a proxy's prefix.
 * @param {string} path
 * @param {RequestInit} options
 */
export async function call(path, options) {
  const headers = new Headers(options.headers);
  if (key.get()) headers.set("Authorization", `Bearer ${key.get()}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `status ${response.status}`);
}

/** @template T @param {string} path @returns {Promise<T>} */
export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
