// The list of slots: its order, its counts, its filter and its keys.

import { byId, element, setChildren } from "./dom.js";
import { matcher } from "./filter.js";
import { Row } from "./row.js";

const [list, field] = [byId("slots"), byId("filter")];
const buttons = new Map(); // By standing, the most pressing first.
let rows = new Map(); // By slot, in the order of the list.
let labels = [];
let only = new URLSearchParams(location.search).get("state"); // The standing that is picked.
field.value = new URLSearchParams(location.search).get("q") ?? "";

export function showSlots(data) {
  labels = data.labels;
  for (const standing of data.standings) if (!buttons.has(standing)) addButton(standing);
  if (!buttons.has(only)) only = null;
  const [before, focused] = [rows, document.activeElement];
  rows = new Map();
  for (const slot of data.slots) {
    const id = JSON.stringify(slot.slot);
    const row = before.get(id) ?? new Row();
    // Take out a row that must move, or all those after it would be moved past it.
    if (row.slot?.standing !== slot.standing) row.item.remove();
    row.show(slot);
    rows.set(id, row);
  }
  for (const [id, row] of before) if (!rows.has(id)) row.item.remove();
  let next = list.firstChild;
  for (const { item } of rows.values()) {
    if (item === next) next = next.nextSibling;
    else list.insertBefore(item, next);
  }
  applyFilter();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

/** Only those on the screen, and one at a time, so that many open rows cost the daemon little. */
export async function updateOpenRows() {
  for (const row of [...rows.values()].filter((one) => one.isOpen)) {
    const { top, bottom } = row.item.getBoundingClientRect();
    // If the daemon hangs, waiting for each row would put off saying so.
    if (bottom > 0 && top < innerHeight && !(await row.loadDetails())) return;
  }
}

function addButton(standing) {
  const button = element("button", `state ${standing}`);
  button.addEventListener("click", () => {
    only = only === standing ? null : standing;
    filterChanged();
  });
  buttons.set(standing, button);
  byId("standings").append(button);
}

function applyFilter() {
  const matches = matcher(field.value, labels);
  const counts = new Map();
  let shown = 0;
  for (const { item, slot, searchable } of rows.values()) {
    const isShown = [null, slot.standing].includes(only) && matches(searchable);
    item.toggleAttribute("hidden", !isShown);
    shown += isShown;
    // Of all slots, so that a filter never hides that something has failed.
    counts.set(slot.standing, (counts.get(slot.standing) ?? 0) + 1);
  }
  for (const [standing, button] of buttons) {
    const count = counts.get(standing) ?? 0;
    setChildren(button, `${count} ${standing}${standing === "warning" && count !== 1 ? "s" : ""}`);
    button.ariaPressed = standing === only;
    button.hidden = !count && standing !== only && button !== document.activeElement;
  }
  const total = `${rows.size} slot${rows.size === 1 ? "" : "s"}`;
  setChildren(byId("summary"), shown === rows.size ? total : `${shown} of ${total}`);
  byId("empty").hidden = shown > 0 || !rows.size;
}

function filterChanged() {
  applyFilter();
  scrollTo(0, Math.min(scrollY, document.querySelector("main").offsetTop));
  const url = new URL(location);
  for (const [name, value] of Object.entries({ q: field.value, state: only })) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
}

/** The element that a key moves the focus to, if any. The filter is the stop above the first row. */
function stopFor(key) {
  const stops = [field, ...list.querySelectorAll(":scope > li:not([hidden]) .toggle")];
  const at = stops.indexOf(document.activeElement);
  if (at === 0) return key === "ArrowDown" && stops[1];
  if (key === "/") return field;
  const moves = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 1, End: stops.length - 1 };
  return at > 0 && stops[moves[key]];
}

field.addEventListener("input", filterChanged);
addEventListener("keydown", (event) => {
  const stop = !event.ctrlKey && !event.metaKey && !event.altKey && stopFor(event.key);
  if (!stop) return;
  event.preventDefault();
  stop.focus({ preventScroll: true });
  if (stop === field) field.select();
  else stop.scrollIntoView({ block: "nearest" });
});
// The style sheet keeps a focused row clear of the controls, whose height varies.
new ResizeObserver(([{ target }]) => {
  list.style.setProperty("--controls", `${target.offsetHeight}px`);
}).observe(byId("controls"));
