// A file's rate over time, and its lengths.

import { addChart, axis, colour, draw, line } from "./plot.js";

const container = document.getElementById("workload-charts");
const { rate, prompt_lengths: prompts, output_lengths: outputs } = JSON.parse(document.getElementById("chart-data").textContent);
const lengths = [["Prompt", prompts], ["Output", outputs]].filter(([, histogram]) => histogram);
const rateChart = rate && addChart(container, { name: "rate", title: "Rate", wide: true });
const lengthCharts = lengths.map(([name]) => addChart(container, { name: `${name}-lengths`, title: `${name} lengths` }));

if (rate) {
  // Each rate holds until the next, and the last until the end: a short trace has only one.
  const [times, rates] = [[...rate.time_s, Number(container.dataset.durationS)], [...rate.rps, rate.rps.at(-1)]];
  const steps = () => ({ line: { color: colour("series-1"), shape: "hv", width: 2 }, fill: "tozeroy", hovertemplate: "%{y:,.2f} req/s" });
  draw(rateChart, () => ({
    traces: [line("Rate", times, rates, 1, "solid", steps())],
    layout: { showlegend: false, xaxis: axis("seconds"), yaxis: axis("req/s") },
  }));
}
lengths.forEach(([, { edges, counts }], index) =>
  draw(lengthCharts[index], () => ({
    traces: [{ type: "bar", name: "Requests", x: edges.slice(0, -1), y: counts, offset: 0, width: counts.map((_, bin) => edges[bin + 1] - edges[bin]), marker: { color: colour("series-1") } }],
    layout: { showlegend: false, xaxis: axis("tokens"), yaxis: axis("requests") },
  })),
);
