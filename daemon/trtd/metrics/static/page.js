// Polls the daemon, and shows what it says, or that it says nothing.

import { ask } from "./daemon.js";
import { byId, line, prose, setChildren } from "./dom.js";
import { showSlots, updateOpenRows } from "./list.js";

const POLL_MS = 2000;

let title = document.title;
let lastAnswer = null;

async function update() {
  const { data, problem } = await ask("page.json");
  document.body.classList.toggle("offline", !data);
  byId("offline").hidden = Boolean(data);
  if (!data) {
    const since = lastAnswer ? ` This is what it said at ${lastAnswer.toLocaleString()}.` : "";
    setChildren(byId("offline"), ...prose(problem + since));
    document.title = `Out of date: ${title}`;
    return;
  }
  lastAnswer = new Date();
  document.title = title = `trtd on ${data.host}`;
  setChildren(byId("host"), `on ${data.host}`);
  setChildren(byId("counts"), data.counts);
  setChildren(byId("overview"), ...data.overview.map(line));
  showSlots(data);
  await updateOpenRows();
}

let wake = () => {};
document.addEventListener("visibilitychange", () => wake());
for (;;) {
  if (!document.hidden || !lastAnswer) await update();
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, POLL_MS);
  });
}
