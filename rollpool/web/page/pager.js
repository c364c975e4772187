import { h } from "./dom.js";
import { count } from "./format.js";

const PAGE_SIZE = 50;

/** One page of a long list, and the buttons that turn it. */
export function paged(items, wanted, turn) {
  const last = Math.max(0, Math.ceil(items.length / PAGE_SIZE) - 1);
  const page = Math.min(Math.max(0, Math.floor(Number(wanted)) || 0), last);
  const shown = items.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  const button = (label, to) =>
    h("button", { disabled: to < 0 || to > last ? "" : null, click: () => turn(to) }, label);
  const range = `${count(page * PAGE_SIZE + 1)}–${count(page * PAGE_SIZE + shown.length)}`;
  const text = items.length ? `${range} of ${count(items.length)}` : "Nothing matches";
  return [shown, [h("span", text), button("Previous", page - 1), button("Next", page + 1)]];
}

export function dropdown(label, options, change) {
  const option = ([value, { label }]) => h("option", { value }, label);
  const attributes = { "aria-label": label, change: (event) => change(event.target.value) };
  return h("select", attributes, Object.entries(options).map(option));
}

/** Sorts by a number, largest first, with the items that have none last. */
export const largestFirst = (items, of) =>
  items
    .map((item) => [of(item), item])
    .map((pair) => (Number.isFinite(pair[0]) ? pair : [-Number.MAX_VALUE, pair[1]]))
    .sort((one, other) => other[0] - one[0])
    .map((pair) => pair[1]);
