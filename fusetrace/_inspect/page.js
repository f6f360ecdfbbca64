// Highlights what belongs to the selected element. The rows of the optimized IR link lines to groups.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const words = (text) => (text ?? "").split(" ").filter(Boolean);
const groupsOf = (row) => words(row.dataset.groups);
const operations = all("#optimized [data-groups]");
const lineRows = all("#source [data-line], #traced [data-line]");
const groupParts = all("[data-group]");
let chosen = null;

// Passes keep nothing of a traced operation but its line, so it selects as that line does.
function operationsOf(element) {
  const { group, line } = element.dataset;
  const repeats = new Set(words(group));
  if (group) return operations.filter((row) => groupsOf(row).some((number) => repeats.has(number)));
  if (element.closest("#optimized")) return [element];
  return operations.filter((row) => line && row.dataset.line === line);
}

function matchesOf(element) {
  const rows = operationsOf(element);
  const lines = new Set([element, ...rows].map((row) => row.dataset.line));
  const groups = new Set(element.dataset.group ? words(element.dataset.group) : rows.flatMap(groupsOf));
  return [
    element,
    ...rows,
    ...lineRows.filter((row) => lines.has(row.dataset.line)),
    ...groupParts.filter((part) => words(part.dataset.group).some((number) => groups.has(number))),
  ];
}

// Scrolls the pane alone: scrollIntoView would also move a notebook around the page.
function reveal(pane) {
  const first = pane.querySelector(".match");
  if (!first) return;
  const top = first.offsetTop - pane.scrollTop;
  if (top < 0 || top + first.offsetHeight > pane.clientHeight) pane.scrollTop = first.offsetTop - pane.clientHeight / 5;
}

function select(element) {
  for (const old of all(".match")) old.classList.remove("match", "chosen");
  chosen = element;
  if (!element) return;
  element.classList.add("chosen");
  for (const match of matchesOf(element)) match.classList.add("match");
  all(".pane").filter((pane) => !pane.contains(element)).forEach(reveal);
}

function toggle(target) {
  const element = target.closest("[data-line], [data-groups], [data-group]");
  if (element && !target.closest("details")) select(element === chosen ? null : element);
}

async function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function showStage(option) {
  const text = option.dataset.text && (await unpacked(option.dataset.text));
  if (!option.selected) return; // another was chosen meanwhile
  if (text) document.querySelector("#pass pre").textContent = text;
  for (const pane of all(".ir")) pane.hidden = pane.id !== option.value;
  reveal(document.getElementById(option.value));
}

// Many groups may launch one kernel, so the page holds its text once.
function showLoops(details) {
  const texts = details.dataset.kernels.split(" ").map((name) => document.getElementById(name).content.textContent);
  details.querySelector("pre").textContent = texts.join("\n\n");
}

document.addEventListener("click", (event) => toggle(event.target));
document.addEventListener("change", (event) => showStage(event.target.selectedOptions[0]));
document.addEventListener("toggle", (event) => event.target.dataset.kernels && showLoops(event.target), true);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter") toggle(event.target);
  if (event.key === "Escape") select(null);
});
