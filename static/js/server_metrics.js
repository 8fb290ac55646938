// What the server's own /metrics showed during a run.

import { addChart, axis, draw, line } from "./plot.js";

const CHARTS = [
  { name: "server-queue", title: "In the server", unit: "requests", scale: 1, series: { running: "Running", waiting: "Waiting", preemptions: "Preempted" } },
  { name: "server-caches", title: "Caches and speculation", unit: "%", scale: 100, series: { kv_usage: "KV cache in use", prefix_hit_rate: "Prefix hits", spec_acceptance: "Drafts accepted" } },
];
const STYLES = [[1, "solid"], [2, "dash"], [4, "dot"]];

export function drawServerMetrics(container, samples) {
  if (!samples?.length) return;
  const times = samples.map((sample) => sample.time_s);
  const charts = CHARTS.map((each) => addChart(container, each));
  CHARTS.forEach(({ unit, scale, series }, index) =>
    draw(charts[index], () => ({
      traces: Object.entries(series)
        .map(([key, label], place) => line(label, times, samples.map((sample) => (sample[key] === null ? null : sample[key] * scale)), ...STYLES[place]))
        .filter((trace) => trace.y.some((value) => value !== null)),
      layout: { xaxis: axis("seconds"), yaxis: axis(unit, { hoverformat: ",.1f" }) },
    })),
  );
}
