// Shows only the knobs that the chosen target has, with its own values as hints, and the usual ranges of its engine and the strategy.

const { targets, ranges, traces, first_ranges: firstRanges } = JSON.parse(document.getElementById("form-data").textContent);
const [target, strategy, workload] = ["id_target", "id_strategy", "id_workload"].map((id) => document.getElementById(id));
const rows = document.querySelectorAll("#knobs [data-knob]");

function showKnobs() {
  for (const row of rows) {
    const own = targets[target.value][row.dataset.knob];
    row.hidden = own === undefined;
    for (const input of row.querySelectorAll("input")) input.disabled = row.hidden;
    row.querySelector("[name$=_start]").placeholder = own ?? "";
  }
}

// A trace brings its own load, unless that would leave nothing to tune.
function chosenRanges() {
  const usual = ranges[target.value][strategy.value === "hill-climb" ? "climb" : "usual"];
  const playsTrace = traces.includes(Number(workload.value)) && "max_num_seqs" in targets[target.value];
  return playsTrace ? { ...usual, concurrency: "" } : usual;
}
let offered = firstRanges ?? chosenRanges();

function swapUntouchedRanges() {
  const [from, to] = [offered, chosenRanges()];
  offered = to;
  for (const row of rows) {
    const values = row.querySelector("[name$=_values]");
    if (values.value === (from[row.dataset.knob] ?? "")) values.value = to[row.dataset.knob] ?? "";
  }
}

function showReplayFields() {
  const hasLoadKnob = [...document.querySelectorAll("[name^=knob_concurrency_], [name^=knob_rate_]")].some((input) => input.type === "text" && input.value);
  for (const name of ["speed", "trace_from_s", "trace_to_s"]) {
    document.getElementById(`id_${name}`).closest(".field").hidden = hasLoadKnob || !traces.includes(Number(workload.value));
  }
}

target.form.addEventListener("change", showReplayFields);
target.addEventListener("change", showKnobs);
for (const choice of [target, strategy, workload]) choice.addEventListener("change", swapUntouchedRanges);
showKnobs();
if (firstRanges) swapUntouchedRanges();
showReplayFields();
