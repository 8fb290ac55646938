// Shows only the knobs that the chosen target can take, and its own values as hints.

const knobsByTarget = JSON.parse(document.getElementById("knobs-by-target").textContent);
const target = document.getElementById("id_target");

function showKnobs() {
  const own = knobsByTarget[target.value];
  document.getElementById("attached-note").hidden = own !== null;
  for (const row of document.querySelectorAll("#knobs [data-restarts]")) {
    row.hidden = own === null;
    for (const input of row.querySelectorAll("input")) input.disabled = row.hidden;
    row.querySelector("[name$=_start]").placeholder = own?.[row.dataset.knob] ?? "";
  }
}
target.addEventListener("change", showKnobs);
showKnobs();
