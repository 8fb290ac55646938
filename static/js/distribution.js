// Latency against percentile, on an axis that gives p90 to p99 as much room as p0 to p90.

import { addChart, asText, axis, draw, line, sloLine } from "./plot.js";

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const TICKS = [0, 50, 90, 95, 99, 99.9, 99.99, 99.999, 99.9999];
const nines = (percentile) => -Math.log10(1 - percentile / 100);
const percentileOf = (count) => `p${Number((100 - 100 * 10 ** -count).toFixed(Math.ceil(count)))}`;

export function drawDistributions(container, settings) {
  const runs = settings.compared ?? [{ name: settings.simulated ? "Simulated" : "Measured", distribution: settings.distribution }];
  const usual = Object.entries({ e2e: "e2e", ttft: "TTFT", itl: "ITL", max_itl: "longest gap" }).map(([metric, label]) => ({ metric, label, limits: [] }));
  const metrics = [...settings.metrics, ...usual.filter((each) => !settings.metrics.some(({ metric }) => metric === each.metric))]
    .filter(({ metric }) => runs.some((run) => run.distribution[metric]));
  const charts = metrics.map(({ metric, label }) => addChart(container, { name: `${metric}-distribution`, title: `${label.replace("longest", "Longest")} by percentile` }));
  metrics.forEach(({ metric, limits }, index) => {
    const curves = runs.map((run) => ({ name: run.name, ...(run.distribution[metric] ?? { nines: [], ms: [] }) }));
    const end = Math.max(...curves.map((curve) => curve.nines.at(-1) ?? 0));
    const ticks = TICKS.filter((each) => charts[index].clientWidth > 400 || ![0, 95].includes(each)); // Or they collide.
    draw(charts[index], () => ({
      traces: [
        ...curves.map((curve, place) =>
          line(asText(curve.name), curve.nines, curve.ms, (place % 4) + 1, DASHES[place % DASHES.length], {
            text: curve.nines.map(percentileOf),
            hovertemplate: "%{text}: %{y:,.1f} ms",
          }),
        ),
        ...limits.map((limit) => sloLine(limit, 0, end)),
      ],
      layout: {
        hovermode: "closest",
        xaxis: axis("percentile", { range: [0, end], tickvals: ticks.map(nines), tickangle: 0, ticktext: ticks.map((each) => `p${each}`) }),
        yaxis: axis("ms"),
      },
    }));
  });
}
