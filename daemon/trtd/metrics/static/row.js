// One slot: a heading, its messages, and the details that it opens to.

import { ask } from "./daemon.js";
import { element, line, prose, setChildren } from "./dom.js";
import { searchable } from "./filter.js";

const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export class Row {
  // These stay for as long as the slot does, so that an update never takes the focus away.
  button = element("button", "toggle");
  #title = element("div", "title", this.button, element("span", ""));
  #cells = element("div", "cells");
  #heading = element("div", "heading", this.#title, this.#cells);
  #lines = element("div", "lines");
  #details = element("div", "details");
  item = element("li", "", this.#heading, this.#lines, this.#details);
  #json = "";

  constructor() {
    this.#setOpen(false);
    this.#heading.addEventListener("click", (event) => {
      const isSelecting = event.target !== this.button && !getSelection().isCollapsed;
      if (isSelecting) return;
      this.button.focus({ preventScroll: true });
      this.#setOpen(!this.isOpen);
      if (this.isOpen) this.loadDetails();
    });
  }

  get isOpen() {
    return !this.#details.hidden;
  }

  #setOpen(isOpen) {
    this.#details.hidden = !isOpen;
    this.button.ariaExpanded = isOpen;
  }

  show(slot) {
    const json = JSON.stringify(slot);
    if (json === this.#json) return;
    this.#json = json;
    this.slot = slot;
    this.searchable = searchable(slot);
    this.item.className = slot.standing;
    this.button.ariaLabel = [slot.name, slot.target, ...slot.states].filter(Boolean).join(", ");
    const target = slot.target && element("span", "dim", ` on ${slot.target}`);
    const ranges = element("span", "ranges", slot.ranges);
    setChildren(this.#title.lastChild, element("bdi", "name", slot.name), target, " ", ranges);
    const serving = slot.showsServing && element("span", "serving", slot.serving);
    const states = element("span", "states", ...slot.states.map(stateBadge), serving);
    setChildren(this.#cells, states, ...figures(slot));
    setChildren(this.#lines, ...slot.lines.map(line));
  }

  /** Whether the daemon gave them. */
  async loadDetails() {
    const { data, problem } = await ask(`slot.json?${new URLSearchParams(this.slot.slot)}`);
    if (data) {
      const changes = section(["What the held version changes", data.changes]);
      setChildren(this.#details, changes, history(data), ...data.sections.map(section));
    } else if (!this.#details.hasChildNodes()) {
      setChildren(this.#details, line({ style: "dim", text: problem }));
    }
    return Boolean(data);
  }
}

// The style sheet shows "was" while the daemon does not answer.
const stateBadge = (state) =>
  element("span", `state ${state}`, state !== "warning" && element("span", "was", "was "), state);

function figures({ precision, accuracy, onSamples, size, version, label }) {
  return [
    element("span", "precision", precision),
    element("span", onSamples ? "accuracy" : "accuracy dim", accuracy),
    element("span", "size", size),
    element("span", "version", version, label && element("bdi", "label", label)),
  ];
}

function section([title, texts]) {
  const lines = texts.map((text) => line({ text }));
  return lines.length > 0 && element("section", "", element("h2", "", title), ...lines);
}

function history({ history: versions, leftOut }) {
  const items = versions.map((version) => {
    const came = element("time", "", TIME.format(new Date(version.cameAt)));
    const state = element("span", "states", element("span", `fate ${version.state}`, version.state));
    const heading = element("div", "heading", came, state, ...figures(version));
    return element("li", "", heading, version.reason && element("p", "dim", ...prose(version.reason)));
  });
  const rest = leftOut ?? (items.length ? null : "No version is recorded yet.");
  return element(
    "section",
    "history",
    element("h2", "", "History"),
    element("ol", "", ...items),
    rest && line({ style: "dim", text: rest }),
  );
}
