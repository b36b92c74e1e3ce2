// Builds the page from nodes. No text, whoever wrote it, is ever parsed as HTML.

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (found instanceof kind) return found;
  throw new Error(`the page lacks #${id}`);
}

/** @param {string} id */
export const part = (id) => find(id, HTMLElement);

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
export function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** @param {string} state */
export const badge = (state) => make("span", `badge ${state}`, state);

/**
 * Leaves what has not changed alone, so that text in it can be selected.
 * @param {string} id
 * @param {(Node | string)[]} children
 */
export function show(id, ...children) {
  const [now, next] = [part(id), part(id).cloneNode()];
  if (next instanceof Element) next.append(...children);
  if (!now.isEqualNode(next)) now.replaceChildren(...next.childNodes);
}

/**
 * @template T
 * @typedef {[title: string, cell: (row: T) => Node | string, className?: "number"]} Column
 */

/**
 * @template T
 * @param {Column<T>[]} columns
 * @param {T[]} rows
 * @param {string} ifEmpty
 */
export function table(columns, rows, ifEmpty) {
  if (rows.length === 0) return make("p", "empty", ifEmpty);
  const head = columns.map(([title, , className]) => make("th", className ?? "", title));
  const body = rows.map((row) => {
    const cells = columns.map(([, cell, className]) => {
      const node = make("td", className ?? "", cell(row) || "–");
      // A long name is cut to fit.
      if (node.textContent.length > 16) node.title = node.textContent;
      return node;
    });
    return make("tr", "", ...cells);
  });
  return make("table", "", make("thead", "", make("tr", "", ...head)), make("tbody", "", ...body));
}
