// Behaviour that any page may use: copy and print buttons, fields that apply to one choice only, and forms that are sent
// once and keep what was typed.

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

// "Add another" leaves a form, which this tab keeps until the way back. Passwords and files are not kept.
const KEPT = "[name]:not([type=password], [type=file], [name=csrfmiddlewaretoken])";
const hasTick = (input) => input.type === "checkbox" || input.type === "radio";
const changed = (input) => input.dispatchEvent(new Event("change", { bubbles: true }));

function fillIn(form, values) {
  for (const input of form.querySelectorAll(KEPT)) {
    if (hasTick(input)) input.checked = values.some(([name, value]) => name === input.name && value === input.value);
    else input.value = values.find(([name]) => name === input.name)?.[1] ?? input.value;
  }
}

for (const link of document.querySelectorAll("[data-adds]")) {
  const [form, choice] = [link.closest("form"), link.closest(".field").querySelector("select")];
  const key = `${location.pathname} ${choice.name}`;
  link.addEventListener("click", () => {
    const inputs = [...form.querySelectorAll(KEPT)].filter((input) => !hasTick(input) || input.checked);
    const open = [...form.querySelectorAll("details")].map((details) => details.open);
    sessionStorage.setItem(key, JSON.stringify({ values: inputs.map((input) => [input.name, input.value]), open }));
  });
  addEventListener("DOMContentLoaded", () => { // After the page's own script has begun to listen.
    const kept = JSON.parse(sessionStorage.getItem(key));
    sessionStorage.removeItem(key);
    if (!kept || !document.referrer.startsWith(link.origin + link.pathname)) return;
    fillIn(form, kept.values);
    form.querySelectorAll("select").forEach(changed);
    fillIn(form, kept.values); // A choice may have filled other fields in.
    form.querySelectorAll("details").forEach((details, index) => (details.open = kept.open[index]));
    choice.value = new URLSearchParams(location.search).get(link.dataset.adds) ?? choice.value;
    changed(choice);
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
