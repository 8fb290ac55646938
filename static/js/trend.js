// A schedule's results over time. A figure is [value, low, high], and a line breaks where the job was changed.

import { addChart, asText, axis, colour, draw, line, sloLine } from "./plot.js";

const container = document.getElementById("trend");
const inUtc = (time) => new Date(time).toISOString().slice(0, -1); // Plotly knows no time zones.
const DAY_MS = 86_400_000;
let drawnJson, points, changes, times, rows;

function series(label, side, name, number, dash, shape) {
  const figures = rows.map((row) => row[side]?.[name] ?? []);
  const reach = (end) => figures.map((figure) => (figure[end] == null ? null : Math.abs(figure[end] - figure[0])));
  return line(label, rows.map((row) => inUtc(row.at)), figures.map((figure) => figure[0] ?? null), number, dash, {
    mode: "lines+markers",
    marker: { size: 7, symbol: figures.map((figure) => (figure[2] === null ? `${shape}-open` : shape)) },
    error_y: { array: reach(2), arrayminus: reach(1), thickness: 1, width: 0 },
    customdata: rows.map((row) => [row[side]?.run, row[side]?.requests]),
    hovertemplate: "%{y:,.4~r} in run %{customdata[0]}, of %{customdata[1]:,} requests",
  });
}

function regressions(name) {
  const worse = points.filter((point) => point.comparison === "worse" && point.measured?.[name]);
  const marker = { symbol: "triangle-down-open", size: 16, color: colour("missed"), line: { width: 2 } };
  return { name: "Regression", x: worse.map((point) => inUtc(point.at)), y: worse.map((point) => point.measured[name][0]), mode: "markers", marker, hoverinfo: "skip" };
}

function marks() {
  const at = (change) => ({ xref: "x", yref: "paper", x: inUtc(change.at) });
  return {
    shapes: changes.map(at).map(({ x, ...axes }) => ({ ...axes, type: "line", x0: x, x1: x, y0: 0, y1: 1, line: { color: colour("muted"), dash: "dot", width: 1 } })),
    annotations: changes.map((change, index) => ({ ...at(change), y: 0, yanchor: "bottom", text: `${index + 1}`, hovertext: asText(change.what), showarrow: false, bgcolor: colour("sunken") })),
  };
}

function plot(name, title, unit, limits = []) {
  const isMeasured = points.some((point) => (point.measured?.[name] ?? point.winner?.[name])?.[0] != null);
  const hasWinners = points.some((point) => point.winner);
  const chart = addChart(container, { name, title, note: isMeasured ? "" : "was not measured", wide: true });
  if (!isMeasured) return chart.replaceWith(document.createElement("p"));
  draw(chart, () => ({
    traces: [
      series(hasWinners ? "Settings in force" : "Result", "measured", name, 1, "solid", "circle"),
      ...(hasWinners ? [series("Winner, at its own load", "winner", name, 2, "dash", "diamond")] : []),
      ...(name === "energy" ? [] : [regressions(name)]), // Energy is not judged.
      ...limits.map((limit) => sloLine(limit, times[0], times.at(-1))),
    ],
    layout: { xaxis: axis("Time (UTC)", { type: "date", ...(points.length + changes.length === 1 && { range: [...times] }) }), yaxis: axis(unit), ...marks() },
  }));
  chart.on("plotly_click", ({ points: [{ customdata }] }) => customdata?.[0] && location.assign(`/runs/${customdata[0]}/`));
}

function show() {
  const json = document.getElementById("trend-data").textContent;
  if (json === drawnJson) return;
  const trend = JSON.parse((drawnJson = json));
  ({ points, changes } = trend);
  times = [...points, ...changes].map((each) => inUtc(each.at)).sort();
  rows = points.flatMap((point, index) => (index && point.job !== points[index - 1].job ? [{ at: point.at }, point] : [point]));
  // Around a lone point, Plotly would count milliseconds.
  if (times.length === 1) times = [-DAY_MS, DAY_MS].map((offset) => inUtc(new Date(points[0].at).getTime() + offset));
  const place = scrollY;
  container.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  container.replaceChildren();
  for (const { metric, label, limits } of trend.metrics) plot(metric, `p99 ${label}`, "ms", limits);
  plot("rate", trend.has_slo ? "Goodput" : "Throughput", "req/s");
  plot("energy", "Energy", "J per request");
  scrollTo(scrollX, place);
}
document.addEventListener("refreshed", show);
show();
