// The page's state and controls. It keeps nothing in the browser's storage or history, which may be written to disk.

import {cardOf, element, fieldOf, rowOf, tableOf, tagsOf, visible} from "./samples.js";

// A preview has at most this many fields.
const TABLE_FIELDS = 8;
const byId = id => document.getElementById(id);
const number = value => value.toLocaleString("en");
const dialog = byId("full");

const summary = await ask("summary");
const corrections = new Map(summary.corrections.map(correction => [correction.position, correction]));
let conditions = [];
let filters = {};
// The page that is shown, and where each page before it started.
let page = {start: 0, samples: [], next: null};
let earlierStarts = [];
// The sample that is open in full, with its fields once they have come.
let opened = null;
// Corrections are sent one after another, so that each builds on the last.
let correcting = Promise.resolve();

async function ask(address, body) {
  const options = body === undefined ? {} : {method: "POST", body: JSON.stringify(body)};
  const response = await fetch(address, options).catch(() => {
    throw new Error("nra-pipeline view does not answer. Has it been stopped?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function showError(message) {
  for (const id of ["error", "full-error"]) byId(id).hidden = true;
  Object.assign(byId(dialog.open ? "full-error" : "error"), {hidden: !message, textContent: visible(message)});
}

// Runs an action for an event, and shows its failure.
function on(id, type, action) {
  byId(id).addEventListener(type, event => {
    if (type === "submit") event.preventDefault();
    attempt(action);
  });
}

async function attempt(action) {
  showError("");
  try {
    await action();
  } catch (error) {
    showError(error.message);
  }
}

// A sample is fetched only when it comes onto the screen.
const watcher = new IntersectionObserver(async entries => {
  const nodes = entries.filter(entry => entry.isIntersecting).map(entry => entry.target);
  for (const node of nodes) watcher.unobserve(node);
  while (nodes.length) {
    const batch = nodes.splice(0, summary.page_samples);
    const failed = error => batch.map(() => [{field: "error", text: error.message}]);
    const previews = await ask("previews", batch.map(node => node.sample.position)).catch(failed);
    batch.forEach((node, place) => {
      node.fill(previews[place]);
      node.classList.remove("waiting");
    });
  }
});

function adopt(node) {
  node.addEventListener("click", event => {
    if (!event.target.closest("audio") && getSelection().isCollapsed) attempt(() => open(node.sample));
  });
  showTags(node);
  watcher.observe(node);
  return node;
}

function clear(container) {
  for (const node of container.querySelectorAll(".sample")) watcher.unobserve(node);
  container.replaceChildren();
}

function showTags(node) {
  const correction = corrections.get(node.sample.position);
  node.querySelector(".tags").replaceChildren(...tagsOf(node.sample, correction));
  node.classList.toggle("dropped", Boolean(correction?.drop));
}

// Empties the list, and returns a function that adds samples to it in the chosen layout.
function startList() {
  clear(byId("samples"));
  if (byId("layout").value === "grid") {
    const grid = byId("samples").appendChild(element("div", {className: "samples"}));
    return samples => grid.append(...samples.map(cardOf).map(adopt));
  }
  const columns = summary.fields.filter(name => name !== summary.label_field).slice(0, TABLE_FIELDS);
  const body = element("tbody", {});
  byId("samples").append(tableOf(columns, body));
  return samples => body.append(...samples.map(sample => adopt(rowOf(sample, columns))));
}

// Shows the page that starts at a position. A filter's samples come in several answers, and a newer page ends the loop.
async function showPage(start) {
  const current = (page = {start, samples: [], next: start, add: startList()});
  byId("start").value = start;
  byId("previous").disabled = start === 0 && !earlierStarts.length;
  byId("next").disabled = true;
  byId("samples").ariaBusy = "true";
  try {
    while (current.next !== null && current.samples.length < summary.page_samples) {
      byId("status").textContent = `Searching, at ${number(current.next)} of ${number(summary.samples)}`;
      const count = summary.page_samples - current.samples.length;
      const found = await ask("page", {...filters, start: current.next, count});
      if (current !== page) return;
      current.samples.push(...found.samples);
      current.next = found.next;
      current.add(found.samples);
    }
  } finally {
    if (current === page) {
      const [first, last] = [current.samples[0], current.samples.at(-1)];
      const span = first && `${current.samples.length} from ${number(first.position)} to ${number(last.position)}`;
      byId("status").textContent = span ?? "No samples";
      byId("next").disabled = current.next === null;
      byId("samples").ariaBusy = "false";
    }
  }
}

async function turnPage(forwards) {
  if (byId(forwards ? "next" : "previous").disabled) return;
  scrollTo(0, 0);
  if (!forwards) return showPage(earlierStarts.pop() ?? Math.max(0, page.start - summary.page_samples));
  earlierStarts.push(page.start);
  return showPage(page.next);
}

function applyFilters() {
  if (byId("value").value !== "") {
    conditions.push({fact: byId("fact").value, comparison: byId("comparison").value, value: byId("value").value});
    byId("value").value = "";
  }
  const buttons = conditions.map(condition => {
    const text = `${condition.fact} ${condition.comparison} ${condition.value}`;
    const onclick = () => {
      conditions = conditions.filter(other => other !== condition);
      attempt(applyFilters);
    };
    return element("button", {type: "button", ariaLabel: `Remove ${text}`, onclick}, `${text} \u00d7`);
  });
  byId("conditions").replaceChildren(...buttons);
  const split = byId("split").selectedIndex > 0 ? byId("split").value : null;
  filters = {among: byId("among").value, split, label: byId("label").value || null, conditions};
  earlierStarts = [];
  return showPage(0);
}

function correct(sample, change) {
  const send = async () => {
    const last = corrections.get(sample.position) ?? {position: sample.position, label: null, drop: false};
    try {
      corrections.set(sample.position, await ask("corrections", {...last, ...change(last)}));
    } finally {
      showCorrections();
    }
  };
  correcting = correcting.then(send, send);
  return correcting;
}

function showCorrections() {
  document.querySelectorAll(".sample").forEach(showTags);
  const all = [...corrections.values()];
  const labels = all.filter(correction => correction.label !== null && !correction.drop).length;
  const drops = all.filter(correction => correction.drop).length;
  // A link stays once it has been shown, so that a file which was saved can be saved again as empty.
  for (const [id, name, count] of [["save-labels", "labels.csv", labels], ["save-drops", "drop.txt", drops]]) {
    byId(id).textContent = `Save ${name} (${number(count)})`;
    if (count) byId(id).hidden = false;
  }
  if (opened) {
    const correction = corrections.get(opened.sample.position);
    byId("full-tags").replaceChildren(...tagsOf({...opened.sample, kind: null, isLeak: false}, correction));
    byId("drop").checked = Boolean(correction?.drop);
  }
}

async function open(sample) {
  const current = (opened = {sample, fields: []});
  const place = placeOfOpened();
  byId("earlier").disabled = place <= 0;
  byId("later").disabled = place < 0 || place === page.samples.length - 1;
  byId("full-key").textContent = visible(sample.key);
  byId("new-label").value = corrections.get(sample.position)?.label ?? "";
  byId("copies-status").hidden = true;
  clear(byId("copies"));
  showFields();
  showCorrections();
  if (!dialog.open) dialog.showModal();
  byId("full-key").focus();
  current.fields = await ask(`samples/${sample.position}`);
  if (current === opened) showFields();
}

function placeOfOpened() {
  return page.samples.findIndex(sample => sample.position === opened.sample.position);
}

function openNeighbour(step) {
  const place = placeOfOpened();
  if (place >= 0 && page.samples[place + step]) return open(page.samples[place + step]);
}

function showFields() {
  const drawn = byId("drawn").checked;
  byId("drawing").hidden = !opened.fields.some(field => field.drawn);
  byId("fields").replaceChildren(...opened.fields.map(field => fieldOf(opened.sample, field, {drawn})));
}

async function showCopies() {
  const current = opened;
  const status = Object.assign(byId("copies-status"), {hidden: false, textContent: "Searching the index"});
  while (true) {
    const found = await ask(`samples/${current.sample.position}/copies`);
    if (current !== opened) return;
    if (found.is_done) {
      const shown = found.total > found.copies.length ? `, of which ${found.copies.length} are shown` : "";
      status.textContent = `Copies: ${number(found.total)}${shown}. The search ${found.looked_for}.`;
      const samples = found.copies.map(copy => ({...copy.sample, kind: copy.kind, isLeak: copy.is_leak}));
      clear(byId("copies"));
      return byId("copies").append(...samples.map(cardOf).map(adopt));
    }
    status.textContent = `Searching the index, at ${number(found.samples_read)} of ${number(summary.samples)}`;
  }
}

// Moves the focus to the next sample in a direction. Up and down go by as many samples as a row has.
function moveFocus(node, across, down) {
  const nodes = [...(dialog.open ? dialog : byId("samples")).querySelectorAll(".sample")];
  if (!node) return nodes[0]?.focus();
  const inRow = nodes.filter(other => other.offsetTop === nodes[0].offsetTop).length;
  nodes[nodes.indexOf(node) + across + down * inRow]?.focus();
}

// Returns what a key does, given the sample's element that has the focus, if one has.
function actionOf(key, node) {
  const sample = node?.sample ?? opened?.sample;
  const opening = then => () => Promise.all([sample === opened?.sample || open(sample), then()]);
  const sideways = step => () => (dialog.open && !node ? openNeighbour(step) : moveFocus(node, step, 0));
  const canMove = node || !dialog.open;
  const actions = {
    arrowleft: sideways(-1),
    arrowright: sideways(1),
    arrowup: canMove && (() => moveFocus(node, 0, -1)),
    arrowdown: canMove && (() => moveFocus(node, 0, 1)),
    enter: node && (() => open(sample)),
    x: sample && (() => correct(sample, last => ({drop: !last.drop}))),
    l: sample && opening(() => byId("new-label").focus()),
    d: sample && opening(showCopies),
    n: !dialog.open && (() => turnPage(true)),
    p: !dialog.open && (() => turnPage(false)),
    "/": !dialog.open && (() => byId("key").focus()),
  };
  return Object.hasOwn(actions, key) && actions[key];
}

document.addEventListener("keydown", event => {
  const isTyping = event.target.closest("input:not([type=checkbox]), select, audio, video");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = actionOf(event.key.toLowerCase(), event.target.closest(".sample"));
  if (action) {
    event.preventDefault();
    attempt(action);
  }
});

dialog.addEventListener("close", () => {
  // The event comes late, and by then another sample may have been opened.
  if (dialog.open) return;
  const place = placeOfOpened();
  opened = null;
  // Removing the players stops them.
  byId("fields").replaceChildren();
  byId("samples").querySelectorAll(".sample")[place]?.focus();
});

function relabel() {
  const label = byId("new-label").value;
  return correct(opened.sample, () => ({label}));
}

on("filters", "submit", applyFilters);
for (const id of ["among", "split", "label"]) on(id, "change", applyFilters);
on("layout", "change", () => {
  page.add = startList();
  page.add(page.samples);
});
on("previous", "click", () => turnPage(false));
on("next", "click", () => turnPage(true));
on("jump", "submit", () => {
  earlierStarts = [];
  return showPage(byId("start").valueAsNumber);
});
on("find", "submit", async () => open(await ask("find", byId("key").value)));
on("earlier", "click", () => openNeighbour(-1));
on("later", "click", () => openNeighbour(1));
on("close", "click", () => dialog.close());
on("new-label", "change", relabel);
on("relabel", "submit", async () => {
  await relabel();
  byId("full-key").focus();
});
on("drop", "change", () => {
  const drop = byId("drop").checked;
  return correct(opened.sample, () => ({drop}));
});
on("drawn", "change", showFields);
on("show-copies", "click", showCopies);

const splitCounts = summary.splits.map(([name, count]) => `${name} ${number(count)}`).join(", ");
document.title = byId("name").textContent = visible(summary.name);
byId("summary").textContent = visible(`${number(summary.samples)} samples${splitCounts && `: ${splitCounts}`}`);
const optionOf = value => element("option", {value}, value);
for (const [name] of summary.splits) byId("split").append(optionOf(name));
for (const name of summary.label_names) byId("classes").append(element("option", {value: name}));
for (const name of summary.facts) byId("fact").append(optionOf(name));
byId("split-filter").hidden = !summary.splits.length;
byId("label-filter").hidden = byId("relabel").hidden = summary.label_field === null;
byId("fact-filter").hidden = !summary.facts.length;
byId("start").max = Math.max(0, summary.samples - 1);
if (summary.listed === null) byId("among").querySelector("[value=listed]").remove();
else byId("among").value = "listed";
showCorrections();
attempt(applyFilters);
