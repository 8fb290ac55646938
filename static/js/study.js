// A finished study: every trial's goodput and energy against each objective, and the goal against each knob.

import { addChart, asText, axis, colour, draw, sloLine } from "./plot.js";

const KINDS = {
  outside: ["Over the limit", "x-thin-open", 8, "control-line"],
  short: ["Short trial", "circle-open", 6, "control-line"],
  within: ["Within", "circle", 8, "series-1"],
  baseline: ["Baseline", "square-open", 12, "series-4"],
  best: ["Best", "star", 16, "series-2"],
};

function scatter(trials, x, y, xMargin) {
  return Object.entries(KINDS).map(([kind, [name, symbol, size, hue]]) => {
    const ofKind = trials.filter((trial) => trial.kind === kind);
    return {
      name,
      mode: "markers",
      x: ofKind.map(x),
      y: ofKind.map(y),
      ...(xMargin && { error_x: { array: ofKind.map(xMargin), color: colour(hue), thickness: 1, width: 0 } }),
      text: ofKind.map((trial) => asText(`Trial ${trial.number}: ${[trial.load, trial.setting].filter(Boolean).join(", ")}`)),
      hovertemplate: "%{text}<br>%{x}, %{y:,.1f}<extra></extra>",
      marker: { symbol, size, color: colour(hue), line: { width: 1.5, color: colour(hue) } },
    };
  });
}

export function drawStudy(container, { goal, objectives }, everyTrial) {
  const trials = everyTrial.filter((trial) => trial.kind);
  const knobs = Object.keys(trials[0]?.knobs ?? {}).filter((knob) => new Set(trials.map((trial) => trial.knobs[knob])).size > 1);
  const frontiers = objectives.map((each, place) => addChart(container, { name: `frontier-${place}`, title: `Goodput and ${each.label}`, note: "★ best, □ baseline, ○ short, × over" }));
  const metered = trials.filter((trial) => trial.joules_per_request);
  const simulated = metered.some((trial) => trial.energy_simulated) ? " (simulated)" : "";
  const energies = (metered.length ? objectives : []).map((each, place) =>
    addChart(container, { name: `energy-${place}`, title: `Energy${simulated} and ${each.label}`, note: "bars show uncertainty" }),
  );
  const effects = knobs.map((knob) => addChart(container, { name: `effect-${knob}`, title: knob, note: knobs.length > 1 ? "other knobs differ too; hover for them" : "" }));
  const goodput = (trial) => trial.goodput_rps;
  objectives.forEach((limit, place) => {
    const latency = (trial) => trial.objectives_ms[place];
    draw(frontiers[place], () => ({
      traces: [
        ...scatter(trials, goodput, latency).map((trace) => ({ ...trace, showlegend: false })),
        sloLine(limit, 0, 1.05 * Math.max(...trials.map(goodput), 1)),
      ],
      layout: { hovermode: "closest", xaxis: axis("goodput, req/s", { hoverformat: ",.1f" }), yaxis: axis("ms") },
    }));
  });
  energies.forEach((chart, place) => {
    const joules = (trial) => trial.joules_per_request;
    const margin = (trial) => joules(trial) * trial.energy_uncertainty;
    draw(chart, () => ({
      traces: [
        ...scatter(metered, joules, (trial) => trial.objectives_ms[place], margin).map((trace) => ({ ...trace, showlegend: false })),
        sloLine(objectives[place], 0, 1.05 * Math.max(...metered.map((trial) => joules(trial) + margin(trial)))),
      ],
      layout: { hovermode: "closest", xaxis: axis(`J per request${simulated}`, { hoverformat: ",.3r" }), yaxis: axis("ms") },
    }));
  });
  knobs.forEach((knob, place) => {
    const values = [...new Set(trials.map((trial) => trial.knobs[knob]))];
    const numeric = values.every((value) => typeof value === "number");
    const type = !numeric ? "category" : Math.min(...values) > 0 && Math.max(...values) / Math.min(...values) >= 8 ? "log" : "linear";
    const ticks = numeric && values.length <= 6 ? { tickvals: values } : type === "log" ? { tickvals: [-1, 0, 1, 2, 3, 4, 5].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power)) } : {};
    draw(effects[place], () => ({
      traces: scatter(trials, (trial) => (numeric ? trial.knobs[knob] : asText(trial.labels[knob])), (trial) => trial.figure),
      layout: { hovermode: "closest", xaxis: axis(knob, { type, rangemode: "normal", ...ticks }), yaxis: axis(`${goal.label.split(" per ")[0]}, ${goal.unit}`) },
    }));
  });
}
