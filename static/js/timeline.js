// Latency, goodput, requests in flight, errors and power against time, for a run or a whole study.

import { addChart, asText, axis, colour, draw, line, sloLine } from "./plot.js";

const PERCENTILES = [["p50", 3, "dot"], ["p95", 2, "dashdot"], ["p99", 1, "solid"]];
const [MARGINS_PX, LETTER_PX, LINE_PX] = [72, 6, 13];

export class Timeline {
  points = [];
  marks = [];
  standings = [];

  constructor(container, settings) {
    this.settings = settings;
    const wide = settings.metrics.length % 2 === 1;
    this.latencies = settings.metrics.map(({ metric, label }, index) =>
      addChart(container, { name: metric, title: { itl: "Inter-token latency (ITL)", max_itl: "Longest gap in a reply" }[metric] ?? `${label} latency`, note: "of requests that ended in the last 5 s", wide: wide && !index }),
    );
    this.rates = addChart(container, { name: "goodput", title: settings.has_slo ? "Goodput" : "Throughput" });
    this.counts = addChart(container, { name: "in-flight", title: "Requests in flight and errors" });
    this.best = settings.goal && addChart(container, { name: "best", title: `Best ${settings.goal.label} so far`, note: "within the SLO; confirming can lower it", wide: true });
  }

  addPoint(point) {
    this.points.push(point);
  }

  addStanding(standing) {
    this.standings.push(standing);
  }

  // A trial begins: the lines break, because nothing is measured across a change of knobs.
  addMark(mark) {
    this.marks.push(mark);
    this.points.push({ time_s: mark.time_s });
  }

  draw() {
    const times = this.points.map((point) => point.time_s);
    const series = (pick) => this.points.map((point) => pick(point) ?? null);
    // A probe can be so short that it has a single point, which a line alone would hide.
    const dots = this.marks.length ? { mode: "lines+markers", marker: { size: 3 } } : {};
    const end = Math.max(times.at(-1) ?? 0, 5);
    this.settings.metrics.forEach(({ metric, limits }, index) =>
      draw(this.latencies[index], () => ({
        traces: [
          ...PERCENTILES.map(([name, hue, dash], rank) =>
            line(name, times, series((point) => point[metric]?.[rank]), hue, dash, { hovertemplate: "%{y:,.1f} ms", ...dots }),
          ),
          ...limits.map((limit) => sloLine(limit, 0, end)),
        ],
        layout: this.layout("ms", end, index === 0, this.lacks(metric)),
      })),
    );
    const perSecond = { hovertemplate: "%{y:,.1f} req/s", ...dots };
    draw(this.rates, () => ({
      traces: [
        line("Throughput", times, series((point) => point.throughput_rps), 3, "dot", perSecond),
        ...(this.settings.has_slo ? [line("Goodput", times, series((point) => point.goodput_rps), 1, "solid", perSecond)] : []),
      ],
      layout: this.layout("req/s", end),
    }));
    draw(this.counts, () => ({
      traces: [
        line("In flight", times, series((point) => point.in_flight), 1),
        line("Errors", times, series((point) => point.errors), 4, "dot"),
      ],
      layout: this.layout("requests", end),
    }));
    const metered = this.points.find((point) => point.watts != null);
    if (metered) {
      const simulated = metered.watts_simulated ? " (simulated)" : "";
      this.power ??= this.addPowerChart(`GPU power${simulated}`);
      draw(this.power, () => ({
        traces: [line(`Power${simulated}`, times, series((point) => point.watts), 2, "solid", { hovertemplate: "%{y:,.0f} W", ...dots })],
        layout: { ...this.layout("W", end), showlegend: false },
      }));
    }
    if (!this.best) return;
    const steps = [...this.standings, { ...this.standings.at(-1), time_s: end }];
    draw(this.best, () => {
      const trace = line("Best so far", steps.map((step) => step.time_s), steps.map((step) => step.best ?? null), 1);
      trace.line.shape = "hv";
      return { traces: [trace], layout: { ...this.layout(this.settings.goal.unit, end), showlegend: false } };
    });
  }

  // Only the first reading shows that there is a meter.
  addPowerChart(title) {
    const counts = this.counts.parentElement;
    const chart = addChart(counts.parentElement, { name: "power", title, note: "a gap where the meter gave nothing", wide: true });
    counts.after(chart.parentElement);
    return chart;
  }

  // Replies came, and none had such a figure.
  lacks(metric) {
    return this.points.some((point) => point.e2e) && !this.points.some((point) => point[metric]);
  }

  layout(unit, end, labelled = false, isUnmeasured = false) {
    const upright = (x0, x1) => ({ xref: "x", yref: "paper", x0, x1, y0: 0, y1: 1, layer: "below" });
    const shapes = this.marks.map(({ time_s, restart }) => ({
      type: "line",
      ...upright(time_s, time_s),
      line: { color: colour(restart ? "control-line" : "line"), width: 1, dash: restart ? "solid" : "dot" },
    }));
    const note = (x, text, more = {}) => ({ x, text, y: 1, yref: "paper", xanchor: "left", yanchor: "top", showarrow: false, font: { size: 10 }, ...more });
    // A label that has no room stands upright if it is a restart's, or else is a dot. Every mark tells its story on hover.
    const pixelsPerS = (this.latencies[0].clientWidth - MARGINS_PX) / end;
    const annotations = (labelled ? this.marks : []).map((mark, place) => {
      const lines = `${mark.number}: ${mark.change || "again"}`.split(", ");
      const roomPx = ((this.marks[place + 1]?.time_s ?? end) - mark.time_s) * pixelsPerS;
      const fits = roomPx > LETTER_PX * Math.max(...lines.map((each) => each.length));
      const stands = !fits && mark.restart && roomPx > LINE_PX * lines.length;
      return note(mark.time_s, fits || stands ? lines.map(asText).join("<br>") : "•", {
        textangle: stands ? -90 : 0,
        align: stands ? "right" : "left",
        bgcolor: colour("surface"),
        opacity: 0.85,
        hovertext: `Trial ${mark.number}: ${asText(mark.knobs)}<br>${asText(mark.why)}`,
      });
    });
    if (isUnmeasured) annotations.push(note(end / 2, "not measured", { y: 0.5, xanchor: "center", yanchor: "middle", font: { size: 14 } }));
    if (this.settings.warmup_s) {
      shapes.push({ type: "rect", ...upright(0, this.settings.warmup_s), fillcolor: colour("sunken"), line: { width: 0 } });
      annotations.push(note(0, "warm-up", { y: 0, yanchor: "bottom" }));
    }
    return { xaxis: axis("seconds", { range: [0, end], showgrid: !this.marks.length }), yaxis: axis(unit), shapes, annotations };
  }
}
