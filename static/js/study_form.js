// Shows only the knobs that the chosen target has, with its own values as hints, and each strategy's own ranges.

const { targets, climb_ranges: climbRanges, usual_ranges: usualRanges } = JSON.parse(document.getElementById("form-data").textContent);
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

function swapUntouchedRanges() {
  const [from, to] = strategy.value === "hill-climb" ? [usualRanges, climbRanges] : [climbRanges, usualRanges];
  for (const row of rows) {
    const values = row.querySelector("[name$=_values]");
    if (values.value === (from[row.dataset.knob] ?? "")) values.value = to[row.dataset.knob] ?? "";
  }
}

target.addEventListener("change", showKnobs);
strategy.addEventListener("change", swapUntouchedRanges);
showKnobs();
