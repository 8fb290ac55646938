// A target's page: its real traffic as lanes, and the progress of a rollout. What is known only between two bounds is drawn as a band.

import { amount, Lanes } from "./lanes.js";
import { followEvents } from "./live.js";

const SLACK_S = 1; // Between two spans that follow each other.

const seconds = (span) => span.map((ms) => ms / 1000);
const scaled = (value, scale) => (value == null ? null : value * scale);

// Level across each span, and broken where nothing was seen.
function steps(spans, values, scale = 1) {
  const [x, y] = [[], []];
  spans.map(seconds).forEach(([from, to], place, all) => {
    x.push(from), y.push(scaled(values[place], scale));
    if (!(all[place + 1]?.[0] - to < SLACK_S)) x.push(to, to), y.push(y.at(-1), null);
  });
  return { x, y, isStep: true };
}

function ranges(spans, bounds, scale) {
  const high = steps(spans, bounds.map((each) => each && (each[1] ?? Infinity)), scale).y;
  return { ...steps(spans, bounds.map((each) => each && each[0]), scale), high };
}

function trafficLanes({ spans, objectives, ...data }) {
  const latencies = objectives.map(({ label, ms, values_s }, place) => {
    const [unit, scale] = ms >= 1000 ? ["s", 1] : ["ms", 1000];
    return { id: `latency-${place}`, title: label, unit, heightPx: 110, series: [ranges(spans, values_s, scale)], limits: [{ label: "Limit", value: (ms / 1000) * scale }] };
  });
  const failures = data.failed.map((count, place) => count && (data.rates_rps[place] * count) / data.requests[place]);
  const series = [
    { name: "Within the SLO", ...ranges(spans, data.goodputs_rps, 1) },
    { name: "Arrived", hue: 5, dash: "dot", ...steps(spans, data.arrivals_rps) },
    ...(failures.some(Boolean) ? [{ name: "Failed", hue: 4, dash: "dash", ...steps(spans, failures) }] : []),
  ];
  return [...latencies, { id: "goodput", title: "Goodput", unit: "req/s", heightPx: 80, series }];
}

function engineLanes(vitals) {
  const missing = vitals.spans.length ? "not reported" : "no data";
  const of = (key, scale) => steps(vitals.spans, vitals[key], scale);
  const inside = [{ name: "Running", ...of("running") }, { name: "Waiting", hue: 4, dash: "dash", ...of("waiting") }];
  return [
    { id: "requests", title: "Requests in the server", heightPx: 80, series: inside },
    { id: "kv", title: "KV cache in use", unit: "%", top: 100, series: [{ hue: 3, isFilled: true, ...of("kv_usage", 100) }] },
    { id: "hits", title: "Prefix-cache hits", unit: "%", top: 100, series: [{ hue: 3, isFilled: true, ...of("prefix_hits", 100) }], missing: "no data" },
    { id: "preemptions", title: "Preemptions", unit: "per min", series: [{ hue: 2, isFilled: true, ...of("preemptions", 60) }] },
  ].map((lane) => ({ heightPx: 52, missing, ...lane }));
}

function causeLanes({ spans, stages, prompt_tokens, output_tokens }) {
  const styled = (series) => series.map((each, place) => ({ hue: [4, 2, 1, 3, 5][place % 5], dash: ["dash", "dot", undefined][place % 3], ...each }));
  return [
    { id: "stages", title: "Mean time by stage", unit: "ms", series: styled(stages.map(({ name, means_s }) => ({ name, ...steps(spans, means_s, 1000) }))) },
    { id: "lengths", title: "Mean lengths", unit: "tokens", series: styled([{ name: "Prompt", ...steps(spans, prompt_tokens) }, { name: "Reply", ...steps(spans, output_tokens) }]) },
  ].map((lane) => ({ heightPx: 64, ...lane }));
}

// The next reading is on its way, so the time since the last is a gap only if that one failed.
function gaps({ spans, own_load, range }, isSilent) {
  const known = [...spans, ...own_load].map(seconds).sort((a, b) => a[0] - b[0]);
  const [from, to] = seconds(range);
  const found = [];
  let until = known[0]?.[0] ?? from;
  for (const span of [...known, ...(isSilent ? [[to, to]] : [])]) {
    if (span[0] - until > Math.max(SLACK_S, (to - from) / 400)) found.push([until, span[0]]);
    until = Math.max(until, span[1]);
  }
  return found;
}

function joined(spans) {
  const whole = [];
  for (const [from, to] of spans) from - whole.at(-1)?.[1] < SLACK_S ? (whole.at(-1)[1] = to) : whole.push([from, to]);
  return whole;
}

function storyAt(data, bands, at) {
  const within = bands.filter(({ from, to }) => from <= at && at < to);
  const place = data.spans.findIndex(([from, to]) => from <= at * 1000 && at * 1000 < to);
  const said = [within.at(-1)?.label, ...within.map((band) => band.text)];
  if (place < 0) return said;
  const [[from, to], failed] = [seconds(data.spans[place]), data.failed[place]];
  said.push(`${data.requests[place].toLocaleString("en")} requests ended in these ${Math.round(to - from).toLocaleString("en")} s${failed ? `, and ${failed.toLocaleString("en")} of them failed or lost their caller` : ""}.`);
  for (const { label, unit, late_shares } of data.objectives) {
    const [low, high] = late_shares[place] ?? [];
    if (high) said.push(`${low < high ? `${amount(100 * low)} to ` : ""}${amount(100 * high, "%")} of ${unit} were over the limit on ${label}.`);
  }
  return said;
}

function figureOf(page) {
  const data = JSON.parse(page.getElementById("traffic-data").textContent);
  const { state } = page.getElementById("lanes").dataset;
  const band = ([from, to], label, hue, text) => ({ from, to, label, hue, text });
  const bands = [
    ...data.rollouts.map(({ rollout, span, live }) => band(seconds(span), "Rollout", "series-1", `Rollout ${rollout}${live ? " changed knobs live" : ""}.`)),
    ...joined(data.own_load.map(seconds)).map((span) => band(span, "Our own load", "series-2", "tailtuner was loading the server, so latency and goodput are left out.")),
    ...gaps(data, state === "no_data").map((span) => band(span, "No data", "inconclusive", "Nothing was read.")),
  ];
  const [from, to] = seconds(data.range);
  return {
    from,
    to,
    lanes: [...trafficLanes(data), ...engineLanes(data.vitals), ...causeLanes(data)],
    bands,
    nowS: state === "no_data" ? undefined : Math.max(data.spans.at(-1)?.[1] ?? 0, data.vitals.spans.at(-1)?.[1] ?? 0) / 1000 - SLACK_S / 2,
    marks: data.marks.map(({ at, text }) => ({ at: at / 1000, label: `${text}.` })),
    story: (at) => storyAt(data, bands, at),
  };
}

if (document.getElementById("lanes")) {
  const lanes = new Lanes(document.getElementById("lanes"), { clock: "utc", hint: "Each lane's latest figure is beside its title. Point at the chart for earlier ones, and what changed." });
  lanes.draw(figureOf(document));
  document.addEventListener("refreshed", ({ detail: page }) => lanes.draw(figureOf(page)));
  if (location.hash === "#knobs-panel") { // On a phone the chart is above it, and grows after the browser has scrolled.
    const growth = new ResizeObserver(() => document.getElementById("knobs-panel").scrollIntoView());
    growth.observe(document.getElementById("lanes"));
    setTimeout(() => growth.disconnect(), 2000);
  }
}

function showProgress(events) {
  if (events.at(-1).kind === "end") return location.reload();
  const step = events.findLast(({ kind }) => kind === "phase" || kind === "progress")?.data;
  if (!step) return;
  document.querySelector("[data-follows] [role=status]").textContent = step.text;
  const bar = document.querySelector("[data-follows] progress");
  step.share === undefined ? bar.removeAttribute("value") : (bar.value = step.share);
}

const stream = document.querySelector("[data-follows]")?.dataset.follows;
if (stream) followEvents(stream, { onEvents: showProgress, onConnection: () => {} });
