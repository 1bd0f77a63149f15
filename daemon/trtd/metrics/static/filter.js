// Which slots a filter's text matches.

const SUFFIX = /\.(onnx|toml).*$/;

const comparable = (text) => text.normalize().toLowerCase().replace(/\s+/g, " ");
const joined = (parts) => parts.filter(Boolean).map(comparable).join("\n");

/** All that a closed row shows, and its model's files. */
export function searchable(slot) {
  const labelled = [slot.name, slot.target, ...slot.states, slot.serving, slot.precision];
  const files = [slot.file, `${slot.slot.model}.onnx`, `${slot.slot.model}.toml`];
  const rest = [slot.ranges, slot.accuracy, slot.size, slot.version, slot.label, ...files];
  return {
    name: comparable(slot.name),
    model: comparable(slot.slot.model),
    labelled: joined(labelled),
    all: joined([...labelled, ...rest, ...slot.lines.map((line) => line.text)]),
  };
}

/** A test for `searchable` values. `labels` are the states, precisions and the like. */
export function matcher(text, labels) {
  const unquoted = comparable(text).replace(/["'`]/g, " ").replace(/ +/g, " ");
  const term = new RegExp(`(?:${labels.join("|")})(?= |$)|\\S+`, "g");
  const terms = unquoted.match(term) ?? [];
  return (row) => terms.every((one) => matches(row, one, labels.includes(one)));
}

function matches(row, term, isLabel) {
  // Not in messages: "ready" is in "already", and many an error has "no" and "engine".
  if (isLabel) return row.labelled.includes(term);
  return row.all.includes(term) || isPathOf(row, term);
}

/** A model's file or its sidecar, with any folders before it, or a path through its slot. */
function isPathOf({ name, model }, term) {
  if (!SUFFIX.test(term)) return name.includes("@") && `${term}/`.includes(`/${name}/`);
  const [stem, own] = [`/${term.replace(SUFFIX, "")}`, `/${model}`];
  return stem.endsWith(own) || own.endsWith(stem);
}
