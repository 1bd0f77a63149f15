// Requests to the daemon. Paths are relative, so that the page works behind a proxy.

const TIMEOUT_MS = 10000;
const OWN_TEXT = "text/plain; version="; // The daemon's type for a refusal, unlike a proxy's.

/** Gives `{ data }`, or else `{ problem }` in words. */
export async function ask(path) {
  try {
    const answer = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (answer.ok) return { data: await answer.json() };
    if (answer.headers.get("Content-Type")?.startsWith(OWN_TEXT)) {
      return { problem: (await answer.text()).trim() };
    }
  } catch {
    // No answer, or half of one.
  }
  return { problem: "trtd does not answer. It has stopped, or cannot be reached at this address." };
}
