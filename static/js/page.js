// Behaviour that any page may use: copy and print buttons, fields that apply to one choice only, and forms that are
// checked, and sent once.

import { keepDraft, restoreDraft } from "./drafts.js";

restoreDraft().forEach(unfoldTo);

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

// One that was refused stays in view, whatever is chosen.
function showFieldsThatApply() {
  for (const field of document.querySelectorAll("[data-when]")) {
    const applies = field.dataset.when.split(" ").every((condition) => {
      const [name, values] = condition.split("=");
      return values.split("|").includes(field.closest("form").elements[name].value);
    });
    field.hidden = !applies && (field.matches(".new-row") || !field.querySelector(".field-error"));
  }
}
document.addEventListener("change", showFieldsThatApply);
showFieldsThatApply();

// A choice that fills other fields in, such as a preset.
for (const choice of document.querySelectorAll("[data-fills]")) {
  choice.addEventListener("change", () => {
    const values = JSON.parse(choice.dataset.fills)[choice.value] ?? {};
    const prefix = choice.name.replace(/\w+$/, "");
    for (const [name, value] of Object.entries(values)) {
      const input = choice.form.elements[prefix + name];
      input.value = value;
      if (value) unfoldTo(input);
    }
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

// A browser refuses, without a word, to send a form with a wrong field that it cannot show. So we do the asking.
function unfoldTo(element) {
  for (let fold = element.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
}
for (const form of document.querySelectorAll("form[method=post]")) form.noValidate = true;

function isFilledIn(form) {
  const wrong = [...form.elements].find((input) => input.willValidate && !input.validity.valid && !input.closest("[hidden]"));
  if (wrong) unfoldTo(wrong);
  return wrong?.reportValidity() ?? true;
}

// An upload can take many seconds, and a second press would start a second job. A small destructive form asks first.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  if (!event.submitter?.formNoValidate && !isFilledIn(form)) return event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  form.ariaBusy = "true";
  keepDraft(form);
});
const release = () => document.querySelectorAll("form[aria-busy]").forEach((form) => (form.ariaBusy = null));
addEventListener("pageshow", release);
addEventListener("keydown", ({ key }) => key === "Escape" && release()); // It also cancels the browser's request.

// In a long form, the reason why it came back may be far down.
const errors = [...document.querySelectorAll(".field-error:not(:has(~ .new-row .field-error))")];
errors.forEach(unfoldTo);
errors[0]?.parentElement.querySelector("input, select, textarea")?.focus({ preventScroll: true });
errors[0]?.scrollIntoView({ block: "center" });
