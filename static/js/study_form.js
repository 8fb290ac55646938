// Keeps the study form true to its target: the knobs that it has, their usual ranges, and a sentence on what Start will do.

const { targets, traces } = JSON.parse(document.getElementById("form-data").textContent);
const plan = document.getElementById("plan");
const form = plan.closest("form");
const fields = form.elements;
const rows = [...document.querySelectorAll("#knobs [data-knob]")];
const LOAD_KNOBS = { open: "rate", closed: "concurrency" };

const isLoad = (knob) => Object.values(LOAD_KNOBS).includes(knob);
const cell = (knob, column) => fields[`knob_${knob}_${column}`];
const chosenTarget = () => targets[fields.target.value];
const restarts = () => chosenTarget().restarts || (chosenTarget().is_managed && fields.may_restart.checked);
const hasTrace = () => traces.includes(fields.workload.value) || (fields.workload.value === "new" && fields["new_workload-source"].value === "trace");

function usualRanges() {
  const usual = chosenTarget()[fields.strategy.value === "hill-climb" ? "climb" : "usual"];
  const mayTune = chosenTarget().may_tune || restarts();
  return Object.fromEntries(Object.entries(usual).filter(([knob]) => mayTune || isLoad(knob)));
}
// Only auto feels its way up to the capacity. The others would try rates far above it.
const usualLoad = () => (fields.strategy.value === "auto" ? "open" : "closed");
let offered = { ranges: usualRanges(), load: usualLoad() };

function swapUntouched() {
  const [from, to] = [offered, { ranges: usualRanges(), load: usualLoad() }];
  offered = to;
  if (fields.mode.value === from.load) fields.mode.value = to.load;
  for (const { dataset: { knob } } of rows) {
    if (cell(knob, "values").value === (from.ranges[knob] ?? "")) cell(knob, "values").value = to.ranges[knob] ?? "";
  }
}

function showWhatApplies() {
  const target = chosenTarget();
  for (const row of rows) {
    const { knob } = row.dataset;
    const own = target.knobs[knob];
    const applies = isLoad(knob) ? knob === LOAD_KNOBS[fields.mode.value] : own !== undefined && !fields.keeps_settings.checked;
    row.hidden = !applies;
    for (const input of row.querySelectorAll("input")) input.disabled = own === undefined;
    cell(knob, "start").placeholder = own ?? "";
  }
  form.querySelector("[name=mode][value=trace]").closest("div").hidden = !hasTrace() && fields.mode.value !== "trace";
  const hasEngineKnobs = !Object.keys(target.knobs).every(isLoad);
  fields.keeps_settings.closest(".field").hidden = !hasEngineKnobs;
  fields.may_restart.closest(".field").hidden = !target.is_managed;
}

function loadSentence() {
  const knob = LOAD_KNOBS[fields.mode.value];
  if (!knob) return "It replays the trace at its own times.";
  const [values, start] = [cell(knob, "values").value.trim(), cell(knob, "start").value.trim()];
  if (start && !values) return knob === "rate" ? `It holds open arrivals at a rate of ${start}.` : `It holds a closed loop at ${start} users.`;
  const arrivals = { poisson: "Poisson", constant: "constant", gamma: "bursty" }[fields.arrivals.value];
  const load = knob === "rate" ? `rate of open (${arrivals}) arrivals` : "number of users in a closed loop";
  const range = values && values !== offered.ranges[knob] ? ` (${values})` : "";
  const lengths = hasTrace() ? " The trace gives the requests, not their times." : "";
  return `It finds the ${fields.goal.value === "goodput" ? "highest" : "best"} ${load}${range} that meets the SLO.${lengths}`;
}

function knobSentence() {
  const knobs = rows.filter((row) => !row.hidden).map((row) => row.dataset.knob).filter((knob) => !isLoad(knob));
  const tuned = knobs.filter((knob) => cell(knob, "values").value.trim());
  const fixed = knobs.filter((knob) => !tuned.includes(knob) && cell(knob, "start").value.trim());
  const list = (names) => new Intl.ListFormat("en-GB").format(names);
  const does = [tuned.length && `tunes ${list(tuned)}`, fixed.length && `sets ${list(fixed)}`].filter(Boolean);
  if (does.length) return `It ${does.join(", and ")}, ${restarts() ? "starting the server as often as that needs" : "while the server runs"}.`;
  const isHeld = chosenTarget().is_managed && !restarts() && !fields.keeps_settings.checked;
  return `The engine's settings stay as they are${isHeld ? ", since the target is serving" : ""}.`;
}

function sayWhatItWillDo() {
  const target = chosenTarget();
  const budget = fields.budget.value.trim() || (target.is_serving || fields.strategy.value !== "auto" ? "15 minutes" : "an hour");
  const isShared = target.is_serving || !target.is_managed;
  plan.textContent = `${loadSentence()} ${knobSentence()} It takes up to ${budget}. `;
  if (isShared) plan.append(Object.assign(document.createElement("strong"), { textContent: "Anyone who uses this server will notice the load." }));
}

function refresh() {
  swapUntouched();
  showWhatApplies();
  sayWhatItWillDo();
}
form.addEventListener("change", refresh);
addEventListener("pageshow", () => { // The browser may have put back what was typed.
  offered = { ranges: usualRanges(), load: usualLoad() };
  refresh();
});
refresh();
