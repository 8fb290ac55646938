// Fits every table to a narrow screen, including those that a script adds later. One that is too wide gets the class
// "stacked", and its cells get what tables.css needs to show each row as a block.

const narrow = matchMedia("screen and (max-width: 900px)");
const MOST_SQUEEZE = 1.4; // Beyond this, wrapped words make the rows taller than blocks would be.
const [THIRD_CHARS, HALF_CHARS] = [14, 21];

const tidy = (text) => text.replace(/\s+/g, " ").trim();
const ownText = (cell, without = "small") => tidy([...cell.childNodes].map((node) => (node.matches?.(without) ? "" : node.textContent)).join(""));

// Each cell with the first column that it covers.
function* placed(rows) {
  const takenUntil = [];
  for (const [number, row] of [...rows].entries()) {
    let column = 0;
    for (const cell of row.cells) {
      while (takenUntil[column] > number) column++;
      yield [cell, column];
      for (let span = 0; span < cell.colSpan; span++) takenUntil[column++] = number + cell.rowSpan;
    }
  }
}

function headingsOf(table) {
  const headings = [];
  for (const [cell, column] of placed(table.tHead.rows)) {
    for (let at = column; at < column + cell.colSpan; at++) headings[at] = tidy(`${headings[at] ?? ""} ${ownText(cell, "small, .tag")}`);
  }
  return headings;
}

function sizeOf(cell, label) {
  if (!tidy(cell.textContent) && !cell.querySelector("input, select, textarea, img, svg, progress")) return "empty";
  if (cell.colSpan > 1 || cell.querySelector("svg, dl, input[type=text], textarea")) return "whole";
  const notes = [...cell.querySelectorAll("small")].map((note) => tidy(note.textContent));
  const lengths = notes.flatMap((note) => [note.length * 0.7, ...note.split(" ").map((word) => word.length)]);
  const chars = Math.max(ownText(cell).length, label.length * 0.85, ...lengths);
  return chars <= THIRD_CHARS ? "third" : chars <= HALF_CHARS ? "half" : "whole";
}

function labelCells(table) {
  const headings = headingsOf(table);
  const rows = [...table.rows].filter((row) => row.parentElement !== table.tHead);
  for (const [cell, column] of placed(rows)) {
    const label = cell.colSpan > 1 ? "" : (headings[column] ?? "");
    if (label) cell.dataset.label = label;
    cell.dataset.size = sizeOf(cell, label);
  }
  for (const row of rows) {
    const cells = [...row.cells].filter((cell) => cell.dataset.size !== "empty");
    const verdicts = cells.filter((cell) => cell.tagName === "TD" && cell.querySelector(".verdict, .state"));
    const title = cells.find((cell) => !verdicts.includes(cell));
    if (title) title.dataset.part = "title";
    if (title && /^[\d.,]+( |$)/.test(ownText(title))) title.dataset.prefix = title.dataset.label ?? ""; // "3" alone says nothing.
    if (verdicts.length === 1) verdicts[0].dataset.part = "verdict"; // Several need their labels.
    const others = cells.filter((cell) => !cell.dataset.part);
    const fillsLine = (cell) => !cell || cell.dataset.size === "whole";
    for (const [place, cell] of others.entries()) {
      if (fillsLine(others[place - 1]) && fillsLine(others[place + 1])) cell.dataset.size = "whole";
    }
  }
}

function isTooWide(table) {
  const { paddingLeft, paddingRight } = getComputedStyle(table.parentElement);
  const room = Math.min(table.parentElement.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight), document.documentElement.clientWidth);
  if (table.offsetWidth > room + 1) return true;
  table.style.width = "max-content";
  const squeeze = table.offsetWidth / room;
  table.style.width = "";
  return squeeze > MOST_SQUEEZE && room < 600 && table.tHead.rows[0].cells.length > 2;
}

function fit(table) {
  if (!table.tHead?.rows.length || "unstacked" in table.dataset || !table.offsetWidth) return;
  table.classList.remove("stacked");
  if (!narrow.matches || !isTooWide(table)) return;
  labelCells(table);
  table.classList.add("stacked");
}

// A table is fitted again when its room changes, as when a phone is turned or a folded part is opened.
const widths = new WeakMap();
const rooms = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (!target.isConnected) rooms.unobserve(target);
    else if (widths.get(target) !== contentRect.width) requestAnimationFrame(() => target.querySelectorAll("table").forEach(fit));
    widths.set(target, contentRect.width);
  }
});

function adopt(table) {
  if (!table.isConnected) return;
  rooms.observe(table.parentElement);
  if (narrow.matches) fit(table);
}

new MutationObserver((changes) => {
  const tables = changes.flatMap(({ target, addedNodes }) => [
    target.closest("table"),
    ...[...addedNodes].flatMap((node) => (node.nodeName === "TABLE" ? [node] : [...(node.querySelectorAll?.("table") ?? [])])),
  ]);
  new Set(tables.filter(Boolean)).forEach(adopt);
}).observe(document.body, { childList: true, subtree: true });
document.querySelectorAll("table").forEach(adopt);
