// Shows only the knobs that the chosen target has, with its own values as hints, and the usual ranges of its engine and the strategy.

const { targets, ranges, first_ranges: firstRanges } = JSON.parse(document.getElementById("form-data").textContent);
const [target, strategy] = ["id_target", "id_strategy"].map((id) => document.getElementById(id));
const rows = document.querySelectorAll("#knobs [data-knob]");

function showKnobs() {
  for (const row of rows) {
    const own = targets[target.value][row.dataset.knob];
    row.hidden = own === undefined;
    for (const input of row.querySelectorAll("input")) input.disabled = row.hidden;
    row.querySelector("[name$=_start]").placeholder = own ?? "";
  }
}

const chosenRanges = () => ranges[target.value][strategy.value === "hill-climb" ? "climb" : "usual"];
let offered = firstRanges ?? chosenRanges();

function swapUntouchedRanges() {
  const [from, to] = [offered, chosenRanges()];
  offered = to;
  for (const row of rows) {
    const values = row.querySelector("[name$=_values]");
    if (values.value === (from[row.dataset.knob] ?? "")) values.value = to[row.dataset.knob] ?? "";
  }
}

target.addEventListener("change", showKnobs);
target.addEventListener("change", swapUntouchedRanges);
strategy.addEventListener("change", swapUntouchedRanges);
showKnobs();
if (firstRanges) swapUntouchedRanges();
