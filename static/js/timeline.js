// A run, a study or a rollout against time: its events become the lanes of one chart.

import { Lanes, lastUpTo } from "./lanes.js";

const RANKS = [50, 95, 99]; // Of each metric in a tick.
const PHASE_HUES = { Baseline: "series-4", Search: "series-3", Sweep: "series-3", Proof: "series-2", Confirmation: "series-1", "Old settings": "series-4", "New settings": "series-1" };
const SIDES = { old: "Old settings", before: "Old settings", new: "New settings", after: "New settings" };
const SMOOTHING_AT_1_RPS_S = 36;
const SMOOTHING_S = [2, 3, 5, 10, 15, 20, 30, 45, 60, 90, 120];
const BRIDGED_S = 20; // A latency line crosses that long a spell in which no reply ended.

// Each tick with the time that it stands for. A stretch is unbroken load: a restart or a pause begins the next.
function measured(ticks, marks) {
  const usualS = ticks.slice(1).map((tick, index) => tick.time_s - ticks[index].time_s).sort((a, b) => a - b)[ticks.length >> 1] ?? 1;
  const restartsS = marks.filter((mark) => mark.restart).map((mark) => mark.time_s);
  let stretch = 0;
  return ticks.map((tick, index) => {
    const beforeS = ticks[index - 1]?.time_s ?? -Infinity;
    const isFirst = tick.time_s - beforeS > 2 + 3 * usualS || lastUpTo(restartsS, tick.time_s - 0.01) !== lastUpTo(restartsS, beforeS - 0.01);
    stretch += isFirst;
    return { tick, stretch, atS: tick.time_s, stepS: isFirst ? usualS : Math.min(tick.time_s - beforeS, usualS) };
  });
}

function lineOf(steps, pick, bridgedS = 0) {
  const [x, y] = [[], []];
  let last;
  for (const step of steps) {
    const value = pick(step.tick, step) ?? null;
    if (value === null) continue;
    if (last && (step.stretch !== last.stretch || (step.atS - last.atS > bridgedS && step.place > last.place + 1))) x.push(last.atS), y.push(null);
    x.push(step.atS), y.push(value);
    last = step;
  }
  return { x, y };
}

// A slow server's rate would jump between 0 and many times its mean. The root shares the error between noise and lag.
function smoothingS(steps) {
  const rates = steps.map(({ tick }) => tick.throughput_rps).filter((rate) => rate != null);
  const meanRps = rates.reduce((sum, rate) => sum + rate, 0) / rates.length;
  return SMOOTHING_S.find((each) => each * Math.sqrt(meanRps) >= SMOOTHING_AT_1_RPS_S) ?? SMOOTHING_S.at(-1);
}

// A mean around each tick, nearer ones counting more. It leaves out a server that is filling or draining, which would drag it down.
function smoothed(steps, key, windowS) {
  const steady = steps.filter(({ tick }) => tick[key] != null && tick.is_steady !== false);
  const meanAround = (place) => {
    let [sum, weights] = [0, 0];
    for (const way of [-1, 1]) {
      for (let index = place + (way > 0); steady[index]?.stretch === steady[place].stretch; index += way) {
        const weight = steady[index].stepS * (1 - Math.abs(steady[index].atS - steady[place].atS) / (windowS / 2 + 0.5));
        if (weight < 0) break;
        [sum, weights] = [sum + weight * steady[index].tick[key], weights + weight];
      }
    }
    return weights ? sum / weights : null;
  };
  const means = new Map(steady.map((step, place) => [step, meanAround(place)]));
  return lineOf(steps, (_, step) => means.get(step), 3);
}

// Each attempt at a trial, from its mark to the next. Of those that share a number, only the last counts.
function attemptsOf(marks, trials, steps, endS) {
  const [timesS, byNumber] = [steps.map((step) => step.atS), new Map(trials.map((trial) => [trial.number, trial]))];
  return marks.map((mark, place) => {
    const toS = marks[place + 1]?.time_s ?? endS;
    const [first, last] = [steps[lastUpTo(timesS, mark.time_s) + 1], steps[lastUpTo(timesS, toS)]];
    const hasLoad = first?.atS <= toS;
    const isSetAside = marks[place + 1]?.number === mark.number;
    const trial = isSetAside ? undefined : byNumber.get(mark.number); // The next attempt may have other knobs.
    const loadFromS = hasLoad ? Math.max(first.atS - first.stepS, mark.time_s) : toS;
    const isUnbroken = hasLoad && steps[last.place + 1]?.stretch === last.stretch;
    return { mark, trial, isSetAside, fromS: mark.time_s, toS, loadFromS, loadToS: hasLoad && !isUnbroken ? last.atS : toS };
  });
}

// One level for each attempt, from when its load began to when it ended.
function levelsOf(attempts, pick) {
  const [x, y] = [[], []];
  for (const attempt of attempts) {
    const value = attempt.loadToS > attempt.loadFromS && attempt.trial ? (pick(attempt.trial) ?? null) : null;
    if (value !== null) x.push(attempt.loadFromS, attempt.loadToS, attempt.loadToS), y.push(value, value, null);
  }
  return { x, y, isStep: true };
}

// Joins the levels that follow each other closely into one line of steps.
function joined({ x, y }) {
  const kept = [...x.keys()].filter((index) => y[index] !== null || !(x[index + 1] - x[index] < 1.5));
  return { x: kept.map((index) => x[index]), y: kept.map((index) => y[index]), isStep: true };
}

function bandsOf(attempts) {
  const bands = [];
  const add = (label, from, to) => (bands.at(-1)?.label === label ? (bands.at(-1).to = to) : bands.push({ label, from, to, hue: PHASE_HUES[label] }));
  for (const { mark, trial, isSetAside, fromS, loadFromS, toS } of attempts) {
    const phase = isSetAside ? "Set aside" : (trial?.phase ?? SIDES[mark.change]);
    if (mark.restart) add("Starting", fromS, loadFromS);
    if (phase && toS > loadFromS) add(phase, mark.restart ? loadFromS : fromS, toS);
  }
  return bands;
}

function knobLane(name, attempts) {
  const labels = new Map(attempts.filter(({ trial }) => trial?.knobs[name] != null).map(({ trial }) => [trial.knobs[name], trial.labels[name]]));
  const values = [...labels.keys()];
  const levelOf = (value) => (values.every((each) => typeof each !== "string") ? Number(value) : values.indexOf(value));
  const series = joined(levelsOf(attempts, (trial) => (trial.knobs[name] == null ? null : levelOf(trial.knobs[name]))));
  const levels = [...labels].map(([value, label]) => ({ value: levelOf(value), label }));
  return { id: `knob-${name}`, title: name, levels, series: [{ ...series, hue: 5, missing: "–" }], missing: "not known" };
}

export class Timeline {
  #ticks = [];
  #marks = [];
  #trials = [];
  #heardAtMs = 0;
  #isDue = false;

  constructor(container, settings, { isLive }) {
    Object.assign(this, { settings, isLive });
    container.className = "card";
    this.lanes = new Lanes(container, settings.goal ? { hint: "Point at the chart to see what was tried, and why." } : {});
    if (isLive) setInterval(() => performance.now() - this.#heardAtMs > 2000 && this.show({}), 2000); // A start sends no events.
  }

  show({ events = [], ageS = 0, trials = this.#trials }) {
    for (const { kind, data } of events) {
      if (kind === "tick") this.#ticks.push(data);
      if (kind === "trial") this.#marks.push(data);
      if (kind === "tick" || kind === "trial") this.#heardAtMs = performance.now() - 1000 * ageS;
    }
    this.#trials = trials;
    if (this.#isDue) return;
    this.#isDue = true; // Once a frame at most, and never in a hidden tab.
    requestAnimationFrame(() => {
      this.#isDue = false;
      this.lanes.draw(this.#figure());
    });
  }

  #figure() {
    const steps = measured(this.#ticks, this.#marks).map((step, place) => Object.assign(step, { place }));
    const [lastTickS, lastMark] = [steps.at(-1)?.atS ?? 0, this.#marks.at(-1)];
    const isStarting = this.isLive && lastMark?.restart && lastMark.time_s >= lastTickS;
    const endS = Math.max(lastTickS, lastMark?.time_s ?? 0) + (isStarting ? (performance.now() - this.#heardAtMs) / 1000 : 0);
    const attempts = attemptsOf(this.#marks, this.#trials, steps, endS);
    const hasOffered = this.#trials.some((trial) => trial.offered_rps);
    const knobs = Object.keys(this.#trials[0]?.knobs ?? {}).filter((name) => !(name === "rate" && hasOffered));
    const warmUp = this.settings.warmup_s ? [{ label: "Warm-up", from: 0, to: this.settings.warmup_s }] : [];
    const roomS = 10 * 2 ** Math.ceil(Math.log2(Math.max(endS / 80, 1))); // The axis of a live chart moves seldom.
    return {
      from: 0,
      to: this.isLive ? Math.ceil((endS + 1) / roomS) * roomS : endS,
      nowS: this.isLive ? endS : null,
      lanes: [...this.#latencyLanes(steps, attempts), this.#rateLane(steps, attempts, hasOffered), ...knobs.map((name) => knobLane(name, attempts)), ...this.#otherLanes(steps)],
      bands: [...warmUp, ...bandsOf(attempts)],
      marks: attempts.map(({ fromS }) => ({ at: fromS })),
      story: attempts.length ? (atS) => this.#story(attempts[lastUpTo(attempts.map((each) => each.fromS), atS)], atS) : undefined,
    };
  }

  #latencyLanes(steps, attempts) {
    const { has_slo: hasSlo, objectives, metrics } = this.settings;
    const hasReplies = this.#ticks.some((tick) => tick.e2e);
    return (hasSlo ? objectives : metrics.map(({ metric, label }) => ({ metric, percentile: 99, label: `p99 ${label}` }))).map(({ metric, percentile, label, ms }, place, all) => {
      const rolling = (tick) => (label.endsWith(")") || !RANKS.includes(percentile) ? tick.objectives_ms?.[label] : tick[metric]?.[RANKS.indexOf(percentile)]);
      const live = lineOf(steps, rolling, BRIDGED_S);
      const series = this.#trials.length
        ? [{ name: "whole trial", hue: 2, widthPx: 3, missing: "–", ...levelsOf(attempts, (trial) => trial.objectives_ms[place]) }, { name: "latest replies", widthPx: 1.5, ...live }]
        : [{ name: "latest replies", ...live }, ...(percentile > 50 && !label.endsWith(")") ? [{ name: "their median", hue: 3, dash: "dot", ...lineOf(steps, (tick) => tick[metric]?.[0], BRIDGED_S) }] : [])];
      const id = all.findIndex((each) => each.metric === metric) === place ? metric : `${metric}-${place}`;
      return { id, title: label, unit: "ms", series, limits: ms ? [{ label: "limit", value: ms }] : [], missing: hasReplies ? "not measured" : "no reply has ended" };
    });
  }

  #rateLane(steps, attempts, hasOffered) {
    const windowS = smoothingS(steps);
    const served = { name: "throughput", hue: 5, dash: "dot", ...smoothed(steps, "throughput_rps", windowS) };
    const offered = hasOffered ? { name: "offered", hue: 5, missing: "–", dash: "dot", ...joined(levelsOf(attempts, (trial) => trial.offered_rps)) } : served;
    const series = this.settings.has_slo ? [{ name: "goodput", isFilled: true, ...smoothed(steps, "goodput_rps", windowS) }, offered] : [{ ...served, hue: 1, dash: undefined, isFilled: true }, ...(hasOffered ? [offered] : [])];
    const note = `as replies end, smoothed over ${windowS} s`;
    return { id: "goodput", title: this.settings.has_slo ? "Goodput" : "Throughput", unit: "req/s", note, series, missing: "shown once the load is steady" };
  }

  #otherLanes(steps) {
    const errors = this.#ticks.some((tick) => tick.errors) ? [{ name: "errors", hue: 4, dash: "dot", ...lineOf(steps, (tick) => tick.errors) }] : [];
    // The last tick of a trial counts none in flight, since it hands them on.
    const inFlight = lineOf(steps, (tick, { place }) => (steps[place + 1]?.tick.trial !== tick.trial && tick.trial && !tick.in_flight ? null : tick.in_flight), 3);
    const lanes = [{ id: "in-flight", title: "Requests", heightPx: 48, series: [{ name: "in flight", hue: 3, ...inFlight }, ...errors] }];
    const metered = this.#ticks.find((tick) => tick.watts != null);
    const title = `GPU power${metered?.watts_simulated ? " (simulated)" : ""}`;
    return metered ? [...lanes, { id: "power", title, unit: "W", heightPx: 48, series: [{ hue: 2, ...lineOf(steps, (tick) => tick.watts) }] }] : lanes;
  }

  #story(attempt, atS) {
    if (!attempt || atS > attempt.toS) return [];
    const { mark, trial, isSetAside, loadFromS } = attempt;
    if (!this.settings.goal) return [mark.why, mark.knobs];
    const tried = trial ? [trial.load, trial.setting].filter(Boolean).join(", ") : mark.knobs;
    const result = isSetAside ? "set aside" : trial?.result;
    return [[`Trial ${mark.number}`, tried, result].filter(Boolean).join(" · "), mark.restart && atS < loadFromS && "The server is starting.", mark.why, trial?.outcome];
  }
}
