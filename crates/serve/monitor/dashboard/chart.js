// Small charts in SVG.

import { find } from "./dom.js";

const LABELS_WIDTH = 46;

/** @param {string} tag @param {Record<string, string | number>} attributes */
function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.textContent = text;
  return node;
}

/** The least round number that is no less, and whose half is round too. @param {number} value */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6].find((step) => step * power >= value) ?? 10);
}

/**
 * Draws the empty chart, and returns how to place things on it.
 * @param {string} id
 * @param {number} most
 * @param {(value: number) => string} label
 */
function axes(id, most, label) {
  const svg = find(id, SVGSVGElement);
  const { width, height } = svg.getBoundingClientRect();
  const top = ceiling(most);
  /** @param {number} fraction */
  const x = (fraction) => LABELS_WIDTH + fraction * (width - LABELS_WIDTH);
  /** @param {number} value */
  const y = (value) => height - 4 - (value / top) * (height - 10);
  svg.replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      shape("line", { x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
      shape("text", { x: x(0) - 7, y: y(value) }, value ? label(value) : "0"),
    ]),
  );
  return { svg, x, y };
}

/**
 * @param {string} id
 * @param {{at: number, value: number}[]} points `at` runs from 0 on the left to 1 on the right
 * @param {number} least what the scale reaches, however small the values
 * @param {(value: number) => string} label
 */
export function area(id, points, least, label) {
  const { svg, x, y } = axes(id, Math.max(least, ...points.map(({ value }) => value)), label);
  const line = points.map(({ at, value }) => `${x(at)},${y(value)}`).join(" ");
  const floor = `${x(1)},${y(0)} ${x(points[0]?.at ?? 1)},${y(0)}`;
  svg.append(shape("polygon", { points: `${line} ${floor}` }), shape("polyline", { points: line }));
}

/**
 * @param {string} id
 * @param {{value: number, title: string, className: string}[]} points from left to right
 * @param {number} least
 * @param {(value: number) => string} label
 */
export function dots(id, points, least, label) {
  const { svg, x, y } = axes(id, Math.max(least, ...points.map(({ value }) => value)), label);
  points.forEach(({ value, title, className }, index) => {
    const cx = x((index + 0.5) / points.length);
    const dot = shape("circle", { cx, cy: y(value), r: 3, class: className });
    dot.append(shape("title", {}, title));
    svg.append(dot);
  });
}
