// A chart for each reported name, with a line for each job. One job also gets its band, faults and resizes.

import { repeat, request } from "./api.js";
import { element, sentence } from "./dom.js";

const HEIGHT = 220;
const SERIES = ["blue", "amber", "green", "purple", "red", "teal", "pink", "grey"];
const WHOLE = Array.from({ length: 48 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const short = (value) => {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? Number(value.toPrecision(4)).toExponential() : String(Number(value.toPrecision(5)));
};

// uPlot's ticks fail for very small and very large numbers, so it gets logarithms, or values in a unit of their size.
function scaleFor(curves) {
  const values = curves.flatMap((curve) => curve.columns.slice(1).flat()).filter((value) => value !== null);
  if (curves.some((curve) => curve.isLog) && values.every((value) => value > 0)) {
    return { name: "log", forth: Math.log10, back: (exponent) => 10 ** exponent };
  }
  const exponent = Math.floor(Math.log10(Math.max(0, ...values.map(Math.abs)) || 1));
  const unit = Math.abs(exponent) > 8 ? 10 ** Math.max(exponent, -300) : 1;
  return { name: unit, forth: (value) => value / unit, back: (value) => value * unit };
}

export function curves(holder, source, signal) {
  const [notes, grid] = [element("div"), element("div", "charts")];
  const charts = new Map();
  notes.append(...holder.childNodes);
  holder.append(notes, grid);

  async function load() {
    let jobs;
    try {
      jobs = await Promise.all(source.trim().split(" ").map(async (path) => (await request(path, { signal })).json()));
    } catch (error) {
      // The page's own banner has the same words when it is up.
      const isNews = !signal.aborted && document.getElementById("problem").hidden;
      if (isNews) notes.replaceChildren(element("p", "banner", sentence(error.message)));
      return;
    }
    const names = new Set(jobs.flatMap((job) => job.curves.map((curve) => curve.name)));
    const said = jobs.flatMap((job) => job.notes.map((note) => (jobs.length > 1 ? `${job.name}: ${note}` : sentence(note))));
    notes.replaceChildren(...said.map((note) => element("p", "notes", note)));
    if (jobs.some((job) => job.isLoading)) notes.append(element("p", "card empty loading", "Reading the values…"));
    else if (!names.size) notes.append(element("p", "card empty", "No value has been reported yet. A script does that with report(loss=loss)."));
    for (const [name, chart] of charts) if (!names.has(name) && charts.delete(name)) chart.remove();
    for (const name of names) if (!charts.has(name)) charts.set(name, new Chart(grid, name));
    for (const chart of charts.values()) chart.show(jobs);
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => charts.forEach((chart) => chart.repaint()), { signal });
  repeat(load, 2, signal);
}

class Chart {
  constructor(grid, name) {
    this.name = name;
    this.caption = element("p", "quiet");
    this.area = element("div");
    this.figure = element("figure", "card", element("figcaption", "", element("h3", "", name), this.caption), this.area);
    grid.append(this.figure);
    new ResizeObserver(() => this.plot?.setSize({ width: this.area.clientWidth, height: HEIGHT })).observe(this.area);
  }

  show(jobs) {
    const found = jobs.map((job) => job.curves.find((curve) => curve.name === this.name));
    const [own, isOne] = [found.filter(Boolean), jobs.length === 1];
    const scale = scaleFor(own);
    const [steps, ...lines] = isOne ? own[0].columns : uPlot.join(found.map((curve) => curve?.columns.slice(0, 2) ?? [[], []]));
    const data = [steps, ...lines.map((line) => line.map((value) => (value == null ? value : scale.forth(value))))];
    const notFinite = own.reduce((sum, curve) => sum + curve.notFinite, 0);
    const marks = isOne ? jobs[0].marks : [];
    const words = [isOne && `last ${own[0].last}`, scale.name === "log" && "log scale", notFinite && `${notFinite.toLocaleString("en")} not finite`];
    this.caption.textContent = words.filter(Boolean).join(" · ");
    const shown = JSON.stringify([data, marks]);
    if (shown === this.shown) return;
    [this.shown, this.marks] = [shown, marks];
    if (!this.plot || scale.name !== this.scale.name) {
      this.plot?.destroy();
      this.scale = scale;
      this.plot = new uPlot(this.options(jobs), data, this.area);
    } else {
      const { min, max } = this.plot.scales.x;
      const isZoomed = min > this.plot.data[0][0] || max < this.plot.data[0].at(-1);
      this.plot.setData(data, !isZoomed);
      if (isZoomed) this.plot.setScale("x", { min, max });
    }
    const told = marks.map((mark) => `, ${mark.text} at step ${mark.step}`).join("");
    Object.assign(this.plot.over, { role: "img", ariaLabel: `${this.name} by step${told}` });
    this.figure.plot = this.plot;
  }

  options(jobs) {
    const line = { stroke: () => colour("rule"), width: 1 };
    const axis = { stroke: () => colour("quiet"), grid: line, ticks: line, font: "12px system-ui, sans-serif" };
    const value = (_, number) => (number == null ? "–" : short(this.scale.back(number)));
    const lines = jobs.map((job, index) => ({
      label: jobs.length > 1 ? job.name : "value",
      stroke: () => colour(SERIES[index]),
      width: 1.6,
      value,
      points: { size: 4, fill: () => colour(SERIES[index]) },
    }));
    const edges = jobs.length > 1 ? [] : ["lowest", "highest"].map((label) => ({ label, value, width: 0, stroke: "transparent", points: { show: false } }));
    return {
      width: this.area.clientWidth,
      height: HEIGHT,
      scales: { x: { time: false, range: (plot, first, last) => this.stepRange(plot, first, last) } },
      series: [{ label: "step", value: (_, step) => (step == null ? "–" : Math.floor(step).toLocaleString("en")) }, ...lines, ...edges],
      bands: edges.length ? [{ series: [3, 2], fill: () => `${colour("blue")}55` }] : [],
      axes: [
        { ...axis, size: 30, space: 80, incrs: WHOLE },
        { ...axis, size: 64, values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : short(this.scale.back(tick)))), ...(this.scale.name === "log" && { incrs: WHOLE }) },
      ],
      hooks: { draw: [(plot) => this.drawMarks(plot)], setCursor: [(plot) => this.explainMark(plot)] },
    };
  }

  // Unless the user has zoomed in, it has room for a fault that came after the last value.
  stepRange(plot, first, last) {
    const steps = plot.data[0];
    if (first > steps[0] || last < steps.at(-1)) return [first, last];
    return [steps[0], Math.max(steps[0] + 1, steps.at(-1), ...this.marks.map((mark) => mark.step))];
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.lineWidth = 1.4 * devicePixelRatio;
    ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
    for (const { step, kind } of this.marks) {
      const x = plot.valToPos(step, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width + 1) continue;
      ctx.strokeStyle = colour(kind === "fault" ? "red" : "grey");
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
    }
    ctx.restore();
  }

  explainMark(plot) {
    const near = this.marks.find(({ step }) => Math.abs(plot.valToPos(step, "x") - plot.cursor.left) < 6);
    plot.over.title = near ? `Step ${near.step}: ${near.text}` : "";
  }

  repaint() {
    this.plot?.redraw(true, true);
  }

  remove() {
    this.plot?.destroy();
    this.figure.remove();
  }
}
