// A job's log. It follows the end, unless the user has scrolled away from there.

import { repeat, request } from "./api.js";
import { element, sentence } from "./dom.js";

export function log(holder, source, signal) {
  const limit = Number(new URL(source, location.href).searchParams.get("tail")) || 1000;
  const lines = element("div", "card log");
  Object.assign(lines, { tabIndex: 0, role: "log", ariaLabel: "The job's output", ariaLive: "off" });

  function add(rows) {
    const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
    for (const [attempt, speaker, text] of rows.slice(-limit)) {
      lines.append(element("div", "", element("span", "speaker", `${attempt ? `#${attempt} ` : ""}${speaker}`), text));
    }
    // Someone who is reading further up keeps their lines for longer.
    for (let extra = lines.childElementCount - limit * (isAtEnd ? 1 : 5); extra > 0; extra--) lines.firstChild.remove();
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
  }

  async function follow() {
    // A browser has only six connections to the server, so a hidden tab gives its own back.
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    const either = AbortSignal.any([signal, hidden.signal]);
    try {
      const reader = (await request(source, { signal: either })).body.pipeThrough(new TextDecoderStream()).getReader();
      let unread = "";
      let isFirst = true;
      for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
        const batches = (unread + piece.value).split("\n");
        unread = batches.pop();
        for (const batch of batches) {
          if (isFirst) {
            lines.replaceChildren();
            holder.replaceChildren(lines);
          }
          isFirst = false;
          add(JSON.parse(batch));
        }
      }
    } catch (error) {
      const kept = lines.isConnected ? [lines] : [];
      if (!either.aborted) holder.replaceChildren(element("p", "banner", sentence(error.message)), ...kept);
    } finally {
      hidden.abort();
    }
  }

  repeat(follow, 2, signal);
}
