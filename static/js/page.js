// Behaviour that any page may use: copy and print buttons, fields that apply to one choice only, and forms sent once.

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text);
    // The clipboard API exists only on HTTPS and localhost.
    if (navigator.clipboard) await navigator.clipboard.writeText(text.textContent);
    else document.execCommand("copy");
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

document.querySelector("[data-print]")?.addEventListener("click", () => print());

function showFieldsThatApply() {
  for (const field of document.querySelectorAll("[data-when]")) {
    const [name, values] = field.dataset.when.split("=");
    field.hidden = !values.split("|").includes(field.closest("form").elements[name].value);
  }
}
document.addEventListener("change", showFieldsThatApply);
showFieldsThatApply();

// A choice that fills other fields in, such as a preset.
for (const choice of document.querySelectorAll("[data-fills]")) {
  choice.addEventListener("change", () => {
    const values = JSON.parse(choice.dataset.fills)[choice.value] ?? {};
    for (const [name, value] of Object.entries(values)) choice.form.elements[name].value = value;
  });
}

// A table that is wider than its card scrolls, which the keyboard can do only if it can focus something there.
function letTablesTakeFocus() {
  for (const table of document.querySelectorAll(".table")) {
    if (!table.querySelector("a[href], button, input")) table.tabIndex = 0;
  }
}
document.addEventListener("refreshed", letTablesTakeFocus);
letTablesTakeFocus();

// An upload can take many seconds, and a second press would start a second job. A small destructive form asks first.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  form.ariaBusy = "true";
});
const release = () => document.querySelectorAll("form[aria-busy]").forEach((form) => (form.ariaBusy = null));
addEventListener("pageshow", release);
addEventListener("keydown", ({ key }) => key === "Escape" && release()); // It also cancels the browser's request.

// In a long form, the reason why it came back may be far down.
const firstError = document.querySelector(".field-error");
firstError?.parentElement.querySelector("input, select, textarea")?.focus({ preventScroll: true });
firstError?.scrollIntoView({ block: "center" });
