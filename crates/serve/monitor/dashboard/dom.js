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
 * A cell of the class "name" wraps, so that no name is ever cut.
 * @template T
 * @typedef {[title: string, cell: (row: T) => Node | string, className?: string]} Column
 */

/**
 * Each cell has its column's title, which a narrow screen shows in place of the table's head.
 * @template T
 * @param {Column<T>[]} columns
 * @param {T[]} rows
 * @param {string} ifEmpty
 * @param {(row: T) => Node[]} [notes] what goes under a row, across all columns
 */
export function table(columns, rows, ifEmpty, notes) {
  if (rows.length === 0) return make("p", "empty", ifEmpty);
  const head = columns.map(([title, , className]) => make("th", className ?? "", title));
  const bodies = rows.map((row) => {
    const cells = columns.map(([title, cell, className]) => {
      const node = make("td", className ?? "", cell(row) || "–");
      node.dataset.title = title;
      return node;
    });
    const under = Object.assign(make("td", "", ...(notes?.(row) ?? [])), { colSpan: cells.length });
    const extra = under.hasChildNodes() ? [make("tr", "notes", under)] : [];
    return make("tbody", "", make("tr", "", ...cells), ...extra);
  });
  return make("table", "", make("thead", "", make("tr", "", ...head)), ...bodies);
}
