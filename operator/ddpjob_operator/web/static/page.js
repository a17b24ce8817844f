// Keeps the view of this URL current, and starts the widgets in it.

import "./actions.js";
import { repeat, request } from "./api.js";
import { curves } from "./curves.js";
import { element, sentence, show } from "./dom.js";
import { log } from "./log.js";

const view = document.getElementById("view");
const problem = document.getElementById("problem");
const WIDGETS = { curves, log, fragment };
// By element: the source that it shows, and how to stop it.
const widgets = new Map();
// The jobs that are ticked, also those that a filter hides.
const compared = new Set();
let asked = 0;
let answered = 0;

async function refresh() {
  const number = ++asked;
  const isOutdated = () => number < answered || !(answered = number);
  try {
    const html = await (await request(`/api/views${location.pathname}${location.search}`)).text();
    if (isOutdated()) return;
    show(view, html);
    for (const box of view.querySelectorAll("input[name=job]")) box.checked = compared.has(box.value);
    problem.hidden = true;
    document.title = `${view.querySelector("[data-title]").dataset.title} · ddpjob`;
    startWidgets();
  } catch (error) {
    if (isOutdated()) return;
    const text = `${sentence(error.message).replace(/[^.?]$/, "$&.")} This page keeps trying.`;
    if (problem.textContent !== text) problem.textContent = text;
    problem.hidden = false;
    view.querySelector(":scope > .loading")?.remove();
  }
}

function startWidgets() {
  for (const [holder, { source, stop }] of widgets) {
    if (holder.isConnected && holder.dataset.source === source) continue;
    stop.abort();
    widgets.delete(holder);
  }
  for (const holder of view.querySelectorAll("[data-widget]")) {
    if (widgets.has(holder)) continue;
    const { source, widget } = holder.dataset;
    widgets.set(holder, { source, stop: new AbortController() });
    WIDGETS[widget](holder, source, widgets.get(holder).stop.signal);
  }
}

// A part of a view that takes too long to be asked for every second.
function fragment(holder, source, signal) {
  let isShown = false;
  const load = async () => {
    if (isShown) return;
    try {
      show(holder, await (await request(source, { signal })).text());
      isShown = true;
    } catch (error) {
      if (!signal.aborted) holder.replaceChildren(element("p", "banner", sentence(error.message)));
    }
  };
  repeat(load, 5, signal);
}

// Filters are part of the URL. A form says how many milliseconds after the last key they take effect.
let typing;
document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches("[data-filter]")) return;
  const chosen = String(new URLSearchParams([...new FormData(target.form)].filter(([, value]) => value)));
  clearTimeout(typing);
  typing = setTimeout(() => {
    history.replaceState(null, "", location.pathname + (chosen && `?${chosen}`));
    refresh();
  }, Number(target.form.dataset.filter));
});
document.addEventListener("change", ({ target }) => {
  if (target.name === "job") target.checked ? compared.add(target.value) : compared.delete(target.value);
});
document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-filter], #compared")) return;
  event.preventDefault();
  if (event.target.id === "compared") location.assign(`/compare?${new URLSearchParams([...compared].map((key) => ["job", key]))}`);
});
document.addEventListener("acted", refresh);
repeat(refresh, 1, new AbortController().signal);
