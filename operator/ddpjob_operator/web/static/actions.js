// Sends the forms that have `data-action`, and shows what came of it.

import { download, request } from "./api.js";
import { sentence, show } from "./dom.js";

const notice = document.getElementById("notice");
let fading;

// A problem stays until it is clicked, or the next action begins.
function tell(text, isProblem) {
  clearTimeout(fading);
  Object.assign(notice, { textContent: sentence(text), hidden: false, className: isProblem ? "problem" : "" });
  if (!isProblem) fading = setTimeout(() => (notice.hidden = true), 8000);
}

async function act(form) {
  // A dialog closes at once, so its wait shows on the button that has opened it.
  const dialog = form.closest("dialog");
  const button = dialog ? document.querySelector(`[data-opens="${dialog.id}"]`) : form.querySelector("button");
  if (button.ariaBusy) return;
  dialog?.close();
  button.ariaBusy = "true";
  notice.hidden = true;
  try {
    const body = new URLSearchParams(new FormData(form));
    const { said, html, go, file } = await (await request(form.dataset.action, { method: "POST", body })).json();
    if (said) tell(said, false);
    if (html) show(document.getElementById("result"), html);
    if (file) download(file);
    if (go) location.assign(go);
    else document.dispatchEvent(new Event("acted"));
  } catch (error) {
    tell(error.message, true);
  } finally {
    button.ariaBusy = null;
  }
}

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.action) return;
  event.preventDefault();
  act(event.target);
});

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.dataset.opens) document.getElementById(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
  if (target === notice) notice.hidden = true;
  if ("file" in target.dataset) {
    event.preventDefault();
    download(target.getAttribute("href"));
  }
});

document.addEventListener("keydown", ({ key }) => key === "Escape" && (notice.hidden = true));
