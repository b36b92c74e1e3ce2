// Numbers as people read them. What was not measured is shown as a dash.

/** @typedef {number | null | undefined} Measured */

const NONE = "–";
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @param {(value: number) => string} format @returns {(value: Measured) => string} */
const measured = (format) => (value) =>
  value === null || value === undefined ? NONE : format(value);

export const count = measured(whole.format);
export const percent = measured((share) => `${count(share * 100)}%`);
export const speed = measured((tokens) => rounded.format(Math.round(tokens * 10) / 10));
export const gigabytes = measured((bytes) => rounded.format(Math.round(bytes / 1e7) / 100));
export const memory = measured((bytes) => `${count(bytes / 2 ** 20)} MiB`);

export const time = measured((ms) => {
  if (ms < 999.5) return `${count(ms)} ms`;
  if (ms < 120e3) return `${rounded.format(ms / 1e3)} s`;
  return ms < 7200e3 ? `${rounded.format(ms / 60e3)} min` : `${rounded.format(ms / 3600e3)} h`;
});

export const seconds = measured((value) => time(value * 1e3));
