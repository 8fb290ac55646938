// A factsheet's charts, from the same points as its printed ones.

import { asText, axis, colour, draw, line } from "./plot.js";

function trace({ name: given, x, y, style }) {
  const name = asText(given);
  const hover = { hovertemplate: "%{y:,.1f} ms" };
  if (style === "limit") return { name, x, y, mode: "lines", hoverinfo: "skip", line: { color: colour("missed"), dash: "dash", width: 1.5 } };
  if (style === "points") return { name, x, y, mode: "markers", marker: { color: colour("series-1"), size: 8 }, ...hover };
  return style === "main" ? line(name, x, y, 1, "solid", hover) : line(name, x, y, 4, "dot", hover);
}

for (const plot of document.querySelectorAll("[data-chart]")) {
  const { series, unit, x_ticks: ticks } = JSON.parse(plot.dataset.chart);
  const range = [0, Math.max(1, ...series.flatMap((each) => each.x))];
  draw(plot, () => ({
    traces: series.map(trace),
    layout: {
      hovermode: "closest",
      margin: { l: 48, r: 12, t: 28, b: 28 },
      xaxis: axis("", { range, tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, label]) => asText(label)) }),
      yaxis: axis(unit),
    },
  }));
}

// A draft's downloads hold what is typed, even if it was not applied.
document.getElementById("inputs")?.addEventListener("input", ({ target }) => {
  for (const link of document.querySelectorAll('.actions a[href*="format="]')) {
    const url = new URL(link.href);
    url.searchParams.set(target.name, target.value);
    link.href = url;
  }
});
