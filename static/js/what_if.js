// The charts of an experiment or a capacity plan.

import { addChart, asText, axis, colour, draw, line } from "./plot.js";

const HUES = 5;
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "cross", "star"];
const PATTERNS = ["", "/", ".", "x", "\\"];
const MOST_MARKERS = 24;
const MOST_TICKS = 12;

const pick = (choices, place) => choices[place % choices.length];
// A bar's name is broken into short lines, since Plotly would tilt a long one.
const wrapped = (text) => (text.match(/\S.{0,11}(?=\s|$)|\S+/g) ?? []).map(asText).join("<br>");
const plain = (value) => (typeof value === "string" ? wrapped(value) : value);

function traceOf(series, place, kind) {
  const [name, x, hue] = [asText(series.name), series.x.map(plain), (place % HUES) + 1];
  // Rings, since a line would vanish under the simulation that agrees with it.
  if (series.reference) return { name, x, y: series.y, mode: "markers", marker: { color: colour("muted"), symbol: "circle-open", size: 14 } };
  if (kind === "bar") return { name, x, y: series.y, type: "bar", marker: { color: colour(`series-${hue}`), pattern: { shape: pick(PATTERNS, place) } } };
  const marker = { symbol: pick(SYMBOLS, place), size: 7, maxdisplayed: MOST_MARKERS };
  return line(name, x, series.y, hue, pick(DASHES, place), { mode: "lines+markers", marker });
}

// On an axis of its own, so that it spans bars too; as a trace, so that the y axis reaches it.
function limitOf({ label, y }) {
  return { name: asText(label), x: [0, 1], y: [y, y], xaxis: "x2", mode: "lines", hoverinfo: "skip", line: { color: colour("missed"), dash: "dash", width: 1.5 } };
}

function figureOf(chart) {
  const xs = [...new Set(chart.series.filter((series) => !series.reference).flatMap((series) => series.x))];
  const ticks = xs.length <= MOST_TICKS ? { tickvals: xs } : {};
  const across = chart.kind === "bar" ? { type: "category", showgrid: false } : { type: chart.log_x ? "log" : "linear", rangemode: "normal", ...ticks };
  const up = chart.log_y ? { type: "log", tickformat: ",~r", ...logTicks(chart) } : {};
  return {
    traces: [...chart.series.map((series, place) => traceOf(series, place, chart.kind)), ...chart.slo_lines.map(limitOf)],
    layout: {
      xaxis: axis(chart.x_title, across),
      xaxis2: { overlaying: "x", range: [0, 1], visible: false, fixedrange: true },
      yaxis: axis(chart.y_title, { hoverformat: ",.4~r", ...up }),
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    },
  };
}

// Plotly's own log ticks are bare digits between the powers of ten.
function logTicks(chart) {
  const values = [...chart.series.flatMap((series) => series.y), ...chart.slo_lines.map(({ y }) => y)].filter((y) => y > 0);
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log10);
  if (!(high - low > 0.7)) return { type: "linear" };
  const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, step) => 10 ** (Math.floor(low) + step));
  return { tickvals: powers.flatMap((power) => (high - low > 3 ? [power] : [power, 2 * power, 5 * power])) };
}

export function drawWhatIf(container, charts) {
  const wide = (place) => charts.length % 2 === 1 && place === 0;
  const cards = charts.map((chart, place) => addChart(container, { name: `what-if-${place}`, title: chart.title, note: "simulated", wide: wide(place) }));
  charts.forEach((chart, place) => draw(cards[place], () => figureOf(chart)));
}
