// Keeps the parts of a page that are marked data-fresh up to date, and says so when it cannot.

const EVERY_MS = 15_000;
const FOCUSABLE = "a[href], button, [tabindex]";

const warning = Object.assign(document.createElement("p"), { className: "notice warning", id: "stale", role: "alert", hidden: true });
document.querySelector("main").prepend(warning);
let updatedAt = new Date();

function renew(part, from) {
  const focused = [...part.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const scrolled = [...part.querySelectorAll(".table")].map((table) => table.scrollLeft);
  part.replaceChildren(...from.childNodes);
  part.querySelectorAll(".table").forEach((table, place) => (table.scrollLeft = scrolled[place] ?? 0));
  return () => part.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

// Returns why the page was not updated, if it was not.
async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(EVERY_MS) });
  if (response.redirected) return "You are logged out; reload to log in.";
  if (!response.ok) return `The console answers ${response.status}.`;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const parts = [...document.querySelectorAll("[data-fresh]")].map((part) => [part, page.getElementById(part.id)]);
  if (parts.some(([, from]) => !from)) return location.reload();
  const selection = getSelection();
  if (!selection.isCollapsed && parts.some(([part]) => selection.containsNode(part, true))) return "It waits while text is selected.";
  if (parts.some(([part]) => part.querySelector("form[aria-busy]"))) return; // A new copy of it could be sent again.
  const refocusers = parts.map(([part, from]) => renew(part, from));
  document.title = page.title;
  document.dispatchEvent(new CustomEvent("refreshed", { detail: page }));
  refocusers.forEach((refocus) => refocus());
  updatedAt = new Date();
}

async function keepFresh() {
  const reason = await refresh().catch(() => "The console does not answer.");
  warning.hidden = !reason;
  if (reason) warning.textContent = `Not updated since ${updatedAt.toISOString().slice(0, 19).replace("T", " ")} UTC. ${reason}`;
  setTimeout(keepFresh, EVERY_MS);
}
setTimeout(keepFresh, EVERY_MS);
