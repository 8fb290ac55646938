// Goodput and p99 against load, with the knee marked.

import { addChart, axis, colour, draw, line, sloLine } from "./plot.js";

export function drawSweep(container, { sweep, metrics, has_slo: hasSlo }) {
  const loads = sweep.points.map((point) => point.load);
  const series = (name, pick, hue, dash, more = {}) => line(name, loads, sweep.points.map(pick), hue, dash, { mode: "lines+markers", ...more });
  const byRatio = sweep.knob === "concurrency";
  const layout = (unit) => {
    const knee = sweep.knee ? [sweep.knee.load] : [];
    return {
      xaxis: axis(sweep.counts_sessions ? (byRatio ? "sessions under way" : "new sessions a second") : byRatio ? "concurrency" : "offered req/s", { type: byRatio ? "log" : "linear", tickvals: loads, rangemode: "normal" }),
      yaxis: axis(unit, { hoverformat: ",.1f" }),
      shapes: knee.map((load) => ({
        type: "line", x0: load, x1: load, yref: "paper", y0: 0, y1: 1,
        line: { color: colour("text"), width: 1.5, dash: "dot" },
        name: "Knee", showlegend: true,
      })),
    };
  };
  const rates = addChart(container, { name: "sweep-goodput", title: `${hasSlo ? "Goodput" : "Throughput"} against load`, note: "with 95% intervals" });
  const latencies = metrics.map(({ metric, label }) => addChart(container, { name: `sweep-${metric}`, title: `p99 ${label} against load` }));
  const margin = (end) => sweep.points.map((point) => Math.abs(point.goodput_interval_rps[end] - point.goodput_rps));
  draw(rates, () => ({
    traces: [
      ...(hasSlo ? [series("Throughput", (point) => point.throughput_rps, 3, "dot")] : []),
      series(hasSlo ? "Goodput" : "Throughput", (point) => point.goodput_rps, 1, "solid", { error_y: { array: margin(1), arrayminus: margin(0), thickness: 1 } }),
    ],
    layout: layout("req/s"),
  }));
  metrics.forEach(({ metric, limits }, index) =>
    draw(latencies[index], () => ({
      traces: [series("p99", (point) => point.p99_ms[metric], 1), ...limits.map((limit) => sloLine(limit, loads[0], loads.at(-1)))],
      layout: layout("ms"),
    })),
  );
}
