// What one user gets against what one GPU gives, for each candidate of a choice.

import { addChart, asText, axis, colour, draw, line } from "./plot.js";

const SERIES = 5;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up"];

export function drawFrontier(container, { frontiers }) {
  const drawn = frontiers.filter((each) => each.measured.length);
  if (!drawn.length) return;
  const note = "marks are trials, hollow if outside the SLO; dotted lines are simulated by the search's model";
  const chart = addChart(container, { name: "frontier", title: "Speed against efficiency", note, wide: true });
  const xy = (points) => [points.map((each) => each.tokens_per_s_per_user), points.map((each) => each.tokens_per_s_per_gpu)];
  const traces = ({ name, measured, simulated }, place) => {
    const series = (place % SERIES) + 1;
    const symbol = SYMBOLS[(place + Math.floor(place / SERIES)) % SYMBOLS.length];
    const marker = { size: 10, color: colour(`series-${series}`), symbol: measured.map((each) => (each.within_slo ? symbol : `${symbol}-open`)) };
    return [
      line(`${asText(name)} (simulated)`, ...xy(simulated), series, "dot", { legendgroup: place + 1, showlegend: false }),
      line(asText(name), ...xy(measured), series, "solid", { legendgroup: place + 1, mode: "markers", marker }),
    ];
  };
  draw(chart, () => ({
    traces: drawn.flatMap(traces),
    layout: { xaxis: axis("tokens/s per user", { hoverformat: ",.1f" }), yaxis: axis("tokens/s per GPU", { hoverformat: ",.0f" }), hovermode: "closest" },
  }));
}
