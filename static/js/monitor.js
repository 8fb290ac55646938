// A target's real traffic over time. What is known only between two bounds is drawn as a bar between them.

import { addChart, asText, axis, colour, draw, line, sloLine } from "./plot.js";

const MOST_LABELS = 8;
const PATTERNS = ["", "/", ".", "x", "-"];

const utc = (ms) => new Date(ms).toISOString().slice(0, -1); // Plotly would draw a number in the browser's zone.
const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

function bars(data, name, y, series, more = {}) {
  const x = data.spans.map(([from, to]) => utc((from + to) / 2));
  const width = data.spans.map(([from, to]) => to - from);
  return { type: "bar", name, x, y, width, marker: { color: colour(`series-${series}`) }, ...more };
}

function boundedBars(data, name, bounds, scale, unit) {
  const lows = bounds.map((each) => each && each[0] * scale);
  const heights = bounds.map((each) => each && ((each[1] ?? each[0] * 1.1) - each[0]) * scale);
  const words = ([low, high]) => (high === null ? `over ${figure(low * scale)}` : `${figure(low * scale)} to ${figure(high * scale)}`);
  const customdata = bounds.map((each) => (each ? `${words(each)} ${unit}` : "no data"));
  return bars(data, name, heights, 1, { base: lows, customdata, hovertemplate: "%{customdata}" });
}

// Level across each span, and broken where nothing was seen.
function steps(data, name, values, series, dash) {
  const [x, y] = [[], []];
  data.spans.forEach(([from, to], place) => {
    if (place && from - data.spans[place - 1][1] > (to - from) / 10) {
      x.push(utc(from));
      y.push(null);
    }
    x.push(utc(from), utc(to));
    y.push(values[place], values[place]);
  });
  return line(name, x, y, series, dash);
}

function layout(data, unit, more = {}) {
  const whole = { yref: "paper", y0: 0, y1: 1 };
  const shades = data.own_load.map(([from, to]) => ({ type: "rect", x0: utc(from), x1: utc(to), ...whole, layer: "below", fillcolor: colour("line"), line: { width: 0 } }));
  const rules = data.marks.map(({ at, label }) => ({ type: "line", x0: utc(at), x1: utc(at), ...whole, line: { color: colour(label ? "text" : "muted"), width: 1.5, dash: label ? "solid" : "dot" } }));
  // A label lies to the left of its mark, where it would cover an earlier one's.
  const roomMs = (data.range[1] - data.range[0]) / MOST_LABELS;
  const hasRoom = ({ at, label }) => !data.marks.some((other) => other.label === label && other.at < at && at - other.at < roomMs);
  const annotations = data.marks.map(({ at, label, text }) => ({
    x: utc(at),
    yref: "paper",
    y: label ? 1 : 0.88,
    yanchor: "top",
    xanchor: "right",
    showarrow: false,
    text: hasRoom({ at, label }) ? label || "restart" : "•",
    hovertext: asText(text),
    bgcolor: colour("surface"),
    font: { color: colour("text") },
  }));
  const xaxis = axis("", { type: "date", range: data.range.map(utc), rangemode: "normal" });
  return { xaxis, yaxis: axis(unit, { hoverformat: ",.3~r" }), shapes: [...shades, ...rules], annotations, ...more };
}

function objectiveCharts(data, objective) {
  const [from, to] = data.range.map(utc);
  const percents = (end) => objective.late_shares.map((each) => each && each[end] * 100);
  const allowed = objective.allowed_share * 100;
  const latency = () => ({
    traces: [boundedBars(data, "Its bucket", objective.values_s, 1000, "ms"), sloLine(objective, from, to)],
    layout: layout(data, "ms"),
  });
  const lateness = () => ({
    traces: [
      steps(data, "Surely", percents(0), 1),
      ...(objective.late_shares.some((each) => each && each[1] > each[0]) ? [steps(data, "Perhaps", percents(1), 4, "dot")] : []),
      { ...sloLine(objective, from, to), name: `Allowed: ${figure(allowed)}%`, y: [allowed, allowed] },
    ],
    layout: layout(data, `% of ${objective.unit}`),
  });
  return [
    [{ title: objective.label, note: data.own_load.length ? "shaded: our own load, left out" : "" }, latency],
    [{ title: `Late ${objective.unit}`, note: objective.label }, lateness],
  ];
}

function trafficCharts(data) {
  const stageBars = (stage, place) => {
    const trace = bars(data, asText(stage.name), stage.means_s.map((each) => each && each * 1000), (place % 5) + 1);
    trace.marker.pattern = { shape: PATTERNS[place % 5], fillmode: "overlay", fgopacity: 0.25 };
    return trace;
  };
  const stages = () => ({ traces: data.stages.map(stageBars), layout: layout(data, "ms", { barmode: "stack" }) });
  const rates = () => ({
    traces: [
      steps(data, "Ended", data.rates_rps, 1),
      steps(data, "Arrived", data.arrivals_rps, 2, "dash"),
      steps(data, "Surely good", data.goodputs_rps.map((each) => each && each[0]), 4, "dot"),
    ],
    layout: layout(data, "req/s"),
  });
  const lengths = () => ({
    traces: [steps(data, "Prompt", data.prompt_tokens, 1), steps(data, "Reply", data.output_tokens, 4, "dot")],
    layout: layout(data, "tokens"),
  });
  return [
    [{ title: "Where the time goes", note: "mean of each stage", wide: true }, stages],
    [{ title: "Requests" }, rates],
    [{ title: "Mean lengths" }, lengths],
  ];
}

function chartsOf(page) {
  const data = JSON.parse(page.getElementById("monitor-data")?.textContent ?? "null");
  return data ? [...data.objectives.flatMap((objective) => objectiveCharts(data, objective)), ...trafficCharts(data)] : [];
}

const charts = chartsOf(document);
const cards = charts.map(([card], place) => addChart(document.getElementById("monitor-charts"), { name: `traffic-${place}`, ...card }));
const zoomed = new Set(); // These keep their view until a double click resets it.
cards.forEach((card, place) => {
  draw(card, charts[place][1]);
  card.on("plotly_relayout", (change) => "xaxis.range[0]" in change && zoomed.add(card));
  card.on("plotly_doubleclick", () => zoomed.delete(card));
});

document.addEventListener("refreshed", ({ detail: page }) => {
  const newer = chartsOf(page);
  if (newer.length !== cards.length) return location.reload();
  cards.forEach((card, place) => zoomed.has(card) || draw(card, newer[place][1]));
});
