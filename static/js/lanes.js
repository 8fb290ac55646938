// Stacked lanes on one time axis, with one cursor. Every word sits between the lanes, so none lies over data.
// The page loads Plotly and css/lanes.css.
//
//   const lanes = new Lanes(container, { clock: "utc", hint: "Point at the chart to …" });
//   lanes.draw({
//     from, to,                                  // Seconds: since the start, or with clock "utc" since 1970.
//     lanes: [{
//       id, title, unit, note, heightPx,
//       series: [{ name, x, y, hue, dash, isStep, isFilled, widthPx, high, missing }],
//       limits: [{ label, value }],              // Dashed. The lane ends at three times the highest; ▲ marks what is above.
//       top,                                     // A fixed end of the scale, such as 100 for per cent.
//       levels: [{ value, label }],              // For a knob: its only ticks, and the words for its values.
//       missing: "not reported",                 // Said beside the title while the lane has no data.
//     }],
//     bands: [{ from, to, label, hue }],         // Shaded, and named in a strip above. `hue` is a CSS variable.
//     marks: [{ at, label }],                    // Upright lines. A label shows while the cursor is near.
//     nowS,                                      // While it is live: whose values to show when there is no cursor.
//     story: (at) => [heading, ...sentences],    // What went on at the cursor.
//   });
//
// A null in `y` is a gap. `high` makes a series a range from `y` to `high`, where Infinity is an open end.

import { colour, draw } from "./plot.js";

const GUTTER_PX = 52; // As --gutter in lanes.css.
const NEAR_PX = 6;
const TICK_PX = 84;
const LIMITS_SHOWN = 3;
const TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 2419200];
const NUMBER = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, maximumFractionDigits: 0, roundingPriority: "morePrecision" });

export const amount = (value, unit = "") => `${NUMBER.format(value)}${unit && unit !== "%" ? " " : ""}${unit}`;

const heightPx = (lane) => lane.heightPx ?? (lane.levels ? 40 : 100);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function styled(made, properties) {
  for (const [name, value] of Object.entries(properties)) made.style.setProperty(name, value);
  return made;
}

function elapsed(seconds) {
  const [whole, two] = [Math.floor(seconds), (part) => String(part).padStart(2, "0")];
  const minutes = Math.floor(whole / 60);
  return `${minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${two(minutes % 60)}`}:${two(whole % 60)}`;
}

function utc(seconds, stepS) {
  const text = new Date(seconds * 1000).toISOString().replace("T", " ");
  if (!stepS) return `${text.slice(0, 19)} UTC`;
  return stepS >= 86400 || seconds % 86400 === 0 ? text.slice(5, 10) : text.slice(11, stepS < 60 ? 19 : 16);
}

// The index of the last x that is not after `at`, or -1.
export function lastUpTo(x, at) {
  let [low, high] = [0, x.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (x[middle] <= at) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// The indices to draw: in each column of pixels only the lowest and the highest, so that no peak or gap is lost.
function thinned({ x, y, high }, from, to, widthPx) {
  const [kept, last, peak] = [[], Math.min(lastUpTo(x, to) + 1, x.length - 1), high ?? y];
  const column = (index) => Math.floor(((x[index] - from) / (to - from)) * widthPx);
  for (let first = Math.max(lastUpTo(x, from), 0), end; first <= last; first = end) {
    let [lowest, highest] = [first, first];
    for (end = first + 1; end <= last && column(end) === column(first) && (y[end] == null) === (y[first] == null); end++) {
      if (y[end] < y[lowest]) lowest = end;
      if (peak[end] > peak[highest]) highest = end;
    }
    kept.push(...new Set([lowest, highest, end - 1].sort((a, b) => a - b)));
  }
  return kept;
}

function scaleOf({ series, limits = [], levels, top }, shown) {
  if (levels) {
    const values = levels.map((level) => level.value);
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const ends = levels.filter((level) => level.value === least || level.value === most);
    const isLog = least > 0 && most > 4 * least;
    const [low, high] = isLog ? [Math.log10(least), Math.log10(most)] : [least, most];
    const margin = (high - low) * 0.25 || 1;
    const ticks = { tickvals: ends.map((level) => level.value), ticktext: ends.map((level) => level.label.replace(/[<&]/g, "").slice(0, 7)) };
    return { ceiling: Infinity, yaxis: { type: isLog ? "log" : "linear", range: [low - margin, high + margin], zeroline: false, ...ticks } };
  }
  const limit = Math.max(0, ...limits.map((each) => each.value));
  let most = limit * 1.15;
  series.forEach(({ y, high }, place) => shown[place].forEach((index) => (most = Math.max(most, y[index] ?? 0, Number.isFinite(high?.[index]) ? high[index] : 0))));
  const ceiling = top ?? (Math.min(most, limit * LIMITS_SHOWN || Infinity) || 1);
  const power = 10 ** Math.floor(Math.log10(ceiling));
  const isCut = top === undefined && most > ceiling; // A line along the top must not be read as the top's value.
  const round = isCut ? ceiling : Math.floor(ceiling / power) * power;
  const tickvals = [0, ...(limit ? [limit] : []), ...(round - limit > 0.2 * ceiling ? [round] : [])];
  const short = (value, from) => (value < from ? amount(value) : `${amount(value / 1000)}k`);
  const ticktext = tickvals.map((value) => (isCut && value === ceiling ? `≥${short(value, 1e4)}` : short(value, 1e5)));
  return { ceiling, yaxis: { range: [-0.04 * ceiling, 1.08 * ceiling], tickvals, ticktext } };
}

function tracesOf(series, indices, ceiling) {
  const hue = colour(`series-${series.hue ?? 1}`);
  const wash = `${hue}${series.high ? 60 : 30}`;
  const x = indices.map((index) => series.x[index]);
  const pick = (values) => indices.map((index) => (values[index] == null ? null : Math.min(values[index], ceiling)));
  const y = pick(series.y);
  const line = { color: hue, dash: series.dash ?? "solid", width: series.widthPx ?? (series.dash ? 1.5 : 2), shape: series.isStep ? "hv" : "linear", simplify: false };
  const edges = series.high ? [y, pick(series.high)] : [y]; // One edge alone would be read as the value.
  const traces = edges.map((edge) => ({ x, y: edge, line: series.high ? { ...line, width: 1 } : line, mode: "lines" }));
  if (series.high || series.isFilled) {
    // One outline for each stretch, since a fill between two lines would run across their gaps.
    const [other, outline] = [series.high ? pick(series.high) : y.map(() => 0), { x: [], y: [] }];
    for (let first = 0, end; first < x.length; first = end + 1) {
      for (end = first; y[end] != null; ) end++;
      const edge = (values) => x.slice(first, end).flatMap((at, place) => (series.isStep ? [at, x[first + place + 1] ?? at] : [at]).map((each) => [each, values[first + place] ?? y[first + place]]));
      for (const [at, value] of [...edge(y), ...edge(other).reverse(), [null, null]]) outline.x.push(at), outline.y.push(value);
    }
    traces.unshift({ ...outline, mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: wash });
  }
  const markers = (places, symbol, size) => ({ x: places.map((place) => x[place]), y: places.map((place) => y[place]), mode: "markers", marker: { symbol, size, color: hue } });
  const places = [...y.keys()].filter((place) => y[place] != null);
  const alone = series.isStep ? [] : places.filter((place) => y[place - 1] == null && y[place + 1] == null);
  const isAbove = (place) => (series.high ?? series.y)[indices[place]] > ceiling;
  const above = places.filter((place) => isAbove(place) && !isAbove(place - 1));
  return [...traces, markers(alone, "circle", 4), { ...markers(above, "triangle-up", 9), y: above.map(() => ceiling) }].filter((trace) => trace.x.length);
}

export class Lanes {
  #rows = new Map();
  #cursorS = null;
  #zoom = null;
  #undrawn = new Map();

  constructor(container, { clock = "elapsed", hint = "Point at the chart to read its values." } = {}) {
    Object.assign(this, { isUtc: clock === "utc", hint: `${hint} Drag to zoom.` });
    this.story = element("div", "lanes-story");
    this.showAll = Object.assign(element("button", "", "Show all"), { type: "button", hidden: true, onclick: () => (this.#zoomTo(null), this.body.focus({ preventScroll: true })) });
    [this.key, this.strip, this.shading, this.axis, this.cursor, this.stack] = ["key", "strip", "shading", "axis", "cursor", "stack"].map((part) => element("div", `lanes-${part}`));
    this.body = Object.assign(element("div", "lanes-body", this.shading, this.strip, this.stack, this.axis, this.cursor), { tabIndex: 0, role: "group", ariaLabel: "Charts over time. The arrow keys move the cursor." });
    this.cursor.append(element("span", ""));
    container.classList.add("lanes");
    container.replaceChildren(element("div", "lanes-head", this.story, this.showAll), this.body, this.key);
    const [, from, to] = location.hash.match(/^#zoom=([\d.]+)-([\d.]+)$/) ?? [];
    if (+from < +to) this.#zoom = [+from, +to];
    this.#listen();
    new ResizeObserver(() => this.figure && this.widthPx !== this.shading.clientWidth && this.draw(this.figure)).observe(this.shading);
    // Paper has another width, and no frame comes before it is printed.
    matchMedia("print").addEventListener("change", () => {
      if (!this.figure) return;
      this.draw(this.figure);
      for (const [plot, lane] of this.#undrawn) this.#plot(plot, lane);
    });
  }

  draw(figure) {
    this.figure = figure;
    [this.from, this.to] = this.#zoom ?? [figure.from, Math.max(figure.to, figure.from + 1)];
    this.widthPx = this.shading.clientWidth;
    this.showAll.hidden = !this.#zoom;
    const rows = figure.lanes.map((lane) => this.#rowFor(lane));
    if (rows.length !== this.stack.children.length || rows.some(({ row }, place) => row !== this.stack.children[place])) this.stack.replaceChildren(...rows.map(({ row }) => row));
    const isIdle = !this.#undrawn.size;
    figure.lanes.forEach((lane, place) => this.#layOut(lane, rows[place]) && this.#undrawn.set(rows[place].plot, lane));
    if (isIdle) this.#plotInTurn();
    this.#drawBackdrop();
    this.#read();
  }

  #rowFor({ id }) {
    if (!this.#rows.has(id)) {
      const [head, plot] = [element("div", "lane-head"), Object.assign(element("div", "lane-plot"), { id: `chart-${id}`, ariaHidden: "true" })];
      this.#rows.set(id, { head, plot, row: element("section", "lane", head, plot) });
    }
    return this.#rows.get(id);
  }

  // True if it has something to plot.
  #layOut(lane, row) {
    const hasData = lane.series.some(({ y }) => y.some((value) => value != null));
    const swatch = (hue, { dash, widthPx }) => styled(element("i", "swatch"), { "--hue": `var(--${hue})`, "border-top-width": `${widthPx ?? 2}px`, "border-top-style": { dot: "dotted", undefined: "solid" }[dash] ?? "dashed" });
    row.values = lane.series.map(() => element("b", ""));
    row.head.replaceChildren(
      element("strong", "", lane.title, ...(lane.unit ? [element("span", "", ` ${lane.unit}`)] : [])),
      ...(hasData ? lane.series : []).map((series, place) => element("span", "lane-series", ...(series.name ? [swatch(`series-${series.hue ?? 1}`, series), `${series.name} `] : []), row.values[place])),
      ...(lane.limits ?? []).map((limit) => element("span", "", swatch("missed", { dash: "dash" }), `${limit.label} ${amount(limit.value, lane.unit)}`)),
      element("span", "lane-note", hasData ? (lane.note ?? "") : (lane.missing ?? "no data")),
    );
    styled(row.plot, { height: `${heightPx(lane)}px` }).hidden = !hasData && !lane.limits?.length;
    return !row.plot.hidden;
  }

  // One lane a frame, so that the cursor never waits for them all.
  #plotInTurn() {
    const [next] = this.#undrawn;
    if (!next) return;
    requestAnimationFrame(() => {
      const [plot] = next;
      const lane = this.#undrawn.get(plot);
      this.#undrawn.delete(plot);
      this.#plotInTurn();
      this.#plot(plot, lane);
    });
  }

  #plot(plot, lane) {
    const shown = lane.series.map((series) => thinned(series, this.from, this.to, this.widthPx));
    const { ceiling, yaxis } = scaleOf(lane, shown);
    const limitLine = ({ value }) => ({ name: "limit", x: [this.from, this.to], y: [value, value], mode: "lines", line: { color: colour("missed"), dash: "dash", width: 1.5 } });
    draw(
      plot,
      () => ({
        traces: [...lane.series.map((series, place) => tracesOf(series, shown[place], ceiling)).reverse().flat(), ...(lane.limits ?? []).map(limitLine)],
        layout: {
          width: this.widthPx + GUTTER_PX,
          height: heightPx(lane),
          margin: { l: GUTTER_PX, r: 0, t: 5, b: 6 },
          showlegend: false,
          xaxis: { range: [this.from, this.to], visible: false },
          yaxis: { gridcolor: colour("line"), zerolinecolor: colour("line"), tickfont: { size: 11 }, ...yaxis },
        },
      }),
      { staticPlot: true, responsive: false },
    );
  }

  #share(at) {
    return Math.min(Math.max((at - this.from) / (this.to - this.from), 0), 1);
  }

  #placed(made, from, to = from) {
    return styled(made, { left: `${100 * this.#share(from)}%`, ...(to > from && { width: `${100 * (this.#share(to) - this.#share(from))}%` }) });
  }

  #drawBackdrop() {
    const bands = (this.figure.bands ?? []).filter((band) => band.to > Math.max(this.from, band.from) && band.from < this.to);
    const marks = (this.figure.marks ?? []).filter((mark) => mark.at >= this.from && mark.at <= this.to);
    const tinted = (band, className, ...text) => styled(Object.assign(element("span", className, ...text), { title: band.label }), { "--hue": `var(--${band.hue ?? "control-line"})` });
    const fits = (band) => (this.#share(band.to) - this.#share(band.from)) * this.widthPx > 6.5 * band.label.length + 8;
    this.shading.replaceChildren(...bands.map((band) => this.#placed(tinted(band, "band"), band.from, band.to)), ...marks.map((mark) => this.#placed(element("span", mark.label ? "mark named" : "mark"), mark.at)));
    this.strip.replaceChildren(...bands.map((band) => this.#placed(tinted(band, "band", fits(band) ? band.label : ""), band.from, band.to)), ...marks.filter((mark) => mark.label).map((mark) => this.#placed(element("span", "pin"), mark.at)));
    const kinds = new Map(bands.map((band) => [band.label, band]));
    this.key.replaceChildren(
      ...[...kinds.values()].map((band) => element("span", "", tinted(band, "band"), band.label)),
      ...(marks.some((mark) => mark.label) ? [element("span", "", element("span", "pin"), "A change")] : []),
      ...(this.figure.lanes.some((lane) => lane.limits?.length) ? [element("span", "", "▲ Above the lane's scale")] : []),
      element("span", "lane-note", this.isUtc ? "Times are UTC" : "Time since the start, in min:s"),
    );
    const stepS = TICKS_S.find((each) => (each / (this.to - this.from)) * this.widthPx >= TICK_PX) ?? this.to - this.from;
    const ticks = [];
    for (let at = Math.ceil(this.from / stepS) * stepS; (1 - this.#share(at)) * this.widthPx > 16; at += stepS) ticks.push(at);
    this.axis.replaceChildren(...ticks.map((at) => this.#placed(element("span", "", this.isUtc ? utc(at, stepS) : elapsed(at)), at)));
  }

  #valueAt(lane, series, at) {
    const { x, y, high } = series;
    const before = lastUpTo(x, at);
    const isOnLine = y[before] != null && (y[before + 1] != null || (series.isStep && before + 1 < x.length));
    const near = [before, before + 1, before - 1].filter((each) => y[each] != null && (isOnLine || Math.abs(x[each] - at) <= (series.isStep ? 0.01 : this.#nearS)));
    const index = series.isStep ? near[0] : near.sort((a, b) => Math.abs(x[a] - at) - Math.abs(x[b] - at))[0];
    if (index === undefined) return series.missing ?? "no data";
    if (lane.levels) return lane.levels.find((level) => level.value === y[index]).label;
    if (high?.[index] === Infinity) return `over ${amount(y[index], lane.unit)}`;
    return high && high[index] !== y[index] ? `${amount(y[index])} to ${amount(high[index], lane.unit)}` : amount(y[index], lane.unit);
  }

  get #nearS() {
    return (NEAR_PX * (this.to - this.from)) / this.widthPx;
  }

  // Writes the values at the cursor beside each lane's title.
  #read() {
    const at = this.#cursorS;
    this.cursor.hidden = at === null;
    const readAt = at ?? this.figure.nowS;
    for (const lane of this.figure.lanes) {
      this.#rows.get(lane.id).values.forEach((value, place) => (value.textContent = readAt == null ? "" : this.#valueAt(lane, lane.series[place], readAt)));
    }
    if (at === null) return this.story.replaceChildren(element("span", "muted", this.hint));
    const [leftPx, rightPx] = [at, this.dragFromS ?? at].map((each) => Math.round(this.#share(each) * this.widthPx)).sort((a, b) => a - b);
    styled(this.cursor.firstChild, { translate: `${leftPx}px`, width: `${rightPx - leftPx}px` });
    const near = (this.figure.marks ?? []).filter((mark) => mark.label && Math.abs(mark.at - at) < this.#nearS).map((mark) => mark.label);
    const [heading, ...sentences] = this.figure.story?.(at) ?? [(this.figure.bands ?? []).find((band) => band.from <= at && at < band.to)?.label];
    this.story.replaceChildren(element("b", "", [this.isUtc ? utc(at) : elapsed(at), heading].filter(Boolean).join(" · ")), ...[...near, ...sentences].filter(Boolean).map((text) => element("span", "", text)));
  }

  #moveTo(at) {
    this.#cursorS = at === null ? null : Math.min(Math.max(at, this.from), this.to);
    if (this.figure) this.#read();
  }

  #zoomTo(range) {
    this.#zoom = range;
    history.replaceState(null, "", range ? `#zoom=${range.map((at) => at.toFixed(1)).join("-")}` : location.pathname + location.search);
    this.draw(this.figure);
  }

  #listen() {
    const timeOf = ({ clientX }) => this.from + ((clientX - this.shading.getBoundingClientRect().left) / this.widthPx) * (this.to - this.from);
    this.body.onpointermove = (event) => this.#moveTo(timeOf(event));
    this.body.onpointerdown = (event) => {
      this.#moveTo(timeOf(event));
      if (event.pointerType !== "mouse" || event.button) return; // A finger's drag moves the cursor.
      this.dragFromS = this.#cursorS;
      this.body.setPointerCapture(event.pointerId);
    };
    this.body.onpointerup = () => {
      const range = [this.dragFromS ?? this.#cursorS, this.#cursorS].sort((a, b) => a - b);
      this.dragFromS = null;
      if (range[1] - range[0] > Math.max(2 * this.#nearS, 1)) this.#zoomTo(range);
    };
    this.body.onpointerleave = (event) => event.pointerType === "mouse" && this.#moveTo(null);
    this.body.onblur = () => this.#moveTo(null);
    this.body.onkeydown = (event) => {
      const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!way) return;
      event.preventDefault();
      this.#moveTo((this.#cursorS ?? (way > 0 ? this.from : this.to)) + (way * (this.to - this.from)) / 100);
    };
  }
}
