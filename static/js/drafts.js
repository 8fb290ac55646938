// What was typed into a form that a logout or a newer login made stale comes back with its page. It stays in this
// tab, holds no field for a secret, and is dropped at the next page unless that says that nothing was done.

const KEY = "tailtuner-draft";
const PAGE = location.pathname + location.search;
const LOGIN = "[autocomplete=current-password]";

const forms = () => [...document.querySelectorAll("main form[method=post]")];
const actionOf = (form) => form.getAttribute("action") ?? "";

// `as_opened` comes back too, so that an edit made elsewhere meanwhile is still noticed.
const fieldsOf = (form) =>
  [...form.querySelectorAll("input[name], select[name], textarea[name]")].filter(
    (field) => field.name === "as_opened" || !field.matches("[type=hidden], [type=password], [type=file], textarea[autocomplete=off]"),
  );

function valuesOf(field) {
  if (field.selectedOptions) return [...field.selectedOptions].map((option) => option.value);
  return field.matches("[type=checkbox], [type=radio]") && !field.checked ? [] : [field.value];
}

function fill(field, values) {
  if (field.options) for (const option of field.options) option.selected = values.includes(option.value);
  else if (field.matches("[type=checkbox], [type=radio]")) field.checked = values.includes(field.value);
  else field.value = values[0];
}

export function keepDraft(form) {
  if (form.querySelector(LOGIN)) return;
  const typed = {};
  for (const field of fieldsOf(form)) (typed[field.name] ??= []).push(...valuesOf(field));
  const place = forms().filter((each) => actionOf(each) === actionOf(form)).indexOf(form);
  sessionStorage.setItem(KEY, JSON.stringify({ page: PAGE, action: actionOf(form), place, typed }));
}

/** Gives the fields that it changed. */
export function restoreDraft() {
  const draft = JSON.parse(sessionStorage.getItem(KEY));
  const saysUnsent = document.querySelector(".unsent");
  sessionStorage.removeItem(KEY);
  if (!draft || !(saysUnsent || draft.isUnsent)) return [];
  const form = draft.page === PAGE && forms().filter((each) => actionOf(each) === draft.action)[draft.place];
  if (!form) {
    if (saysUnsent || document.querySelector(LOGIN)) sessionStorage.setItem(KEY, JSON.stringify({ ...draft, isUnsent: true }));
    return [];
  }
  return fieldsOf(form).filter((field) => {
    const before = String(valuesOf(field));
    if (field.name in draft.typed) fill(field, draft.typed[field.name]);
    return String(valuesOf(field)) !== before;
  });
}
