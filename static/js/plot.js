// What every chart shares: its card, the page's colours, and the SLO line.

const redraws = new Map();

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads a subset of HTML in its labels.
export const asText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;");

export function addChart(container, { name, title, note = "", wide = false }) {
  const card = Object.assign(document.createElement("section"), { className: `card chart-card${wide ? " wide" : ""}` });
  const heading = Object.assign(document.createElement("h2"), { textContent: `${title} ` });
  heading.append(Object.assign(document.createElement("span"), { textContent: note }));
  const chart = Object.assign(document.createElement("div"), { className: "chart", id: `chart-${name}` });
  card.append(heading, chart);
  container.append(card);
  return chart;
}

export function axis(title, more = {}) {
  const line = colour("line");
  return { title: { text: asText(title), standoff: 8 }, gridcolor: line, zerolinecolor: line, automargin: true, rangemode: "tozero", ...more };
}

export function line(name, x, y, series, dash = "solid", more = {}) {
  return { name, x, y, mode: "lines", line: { color: colour(`series-${series}`), dash, width: 2 }, ...more };
}

// A trace rather than a shape, so that the axis always reaches it.
export function sloLine(limit, from, to) {
  const name = `SLO: ${asText(limit.label)} ≤ ${limit.ms.toLocaleString("en")} ms`;
  return { name, x: [from, to], y: [limit.ms, limit.ms], mode: "lines", hoverinfo: "skip", line: { color: colour("missed"), dash: "dash", width: 1.5 } };
}

// `figure` is a function, so that it can be drawn again in the other theme's colours.
export function draw(chart, figure, config = {}) {
  redraws.set(chart, [figure, config]);
  const { traces, layout } = figure();
  const common = {
    font: { family: colour("font"), size: 12, color: colour("muted") },
    hoverlabel: { bgcolor: colour("surface"), bordercolor: colour("line"), font: { color: colour("text") } },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 56, r: 16, t: 30, b: 40 },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    showlegend: true,
    hovermode: "x unified",
    uirevision: "kept",
  };
  Plotly.react(chart, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true, ...config });
}

function redrawAll() {
  for (const [chart, [figure, config]] of redraws) {
    if (!chart.isConnected && redraws.delete(chart)) continue;
    draw(chart, figure, config);
    if (config.responsive !== false) Plotly.relayout(chart, { autosize: true });
  }
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
matchMedia("print").addEventListener("change", redrawAll);
