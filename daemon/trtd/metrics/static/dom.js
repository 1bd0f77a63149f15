// Names and messages come from untrusted models, so they are only ever added as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

/** Replaces only the children that differ, so that selected text outlasts an update. */
export function setChildren(parent, ...children) {
  const wanted = children.filter(Boolean).map((one) => (one instanceof Node ? one : new Text(one)));
  const present = [...parent.childNodes];
  wanted.forEach((child, index) => {
    if (!present[index]) parent.append(child);
    else if (!present[index].isEqualNode(child)) present[index].replaceWith(child);
  });
  for (const child of present.slice(wanted.length)) child.remove();
}

/** A message, in which each trtd command stands out. */
export function prose(text) {
  const parts = text.split(/`(trtd [^`\n]+)`/);
  return parts.map((part, index) => (index % 2 ? element("code", "", part) : part));
}

export function line({ style, text, fraction }) {
  if (style !== "progress") return element("p", style, ...prose(text));
  const bar = element("progress", "");
  bar.ariaLabel = "Progress";
  if (fraction !== null) bar.value = fraction;
  return element("p", style, bar, text);
}
