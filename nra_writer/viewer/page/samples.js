// Turns samples into elements. Whatever comes from an archive is added as a text node, and never as markup.

// A control character would be invisible, and a direction mark would reverse the text after it.
const HIDDEN = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]|\p{Surrogate}/gu;
const ASKING = ["user", "human"];

export function visible(text) {
  return text.replace(HIDDEN, character => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean).map(child => (typeof child === "string" ? visible(child) : child)));
  return node;
}

function tag(className, text) {
  return element("span", {className}, text);
}

// Returns a sample's split and label, and what is to become of it.
export function tagsOf(sample, correction) {
  const newLabel = correction?.label;
  return [
    sample.split !== null && tag("split", sample.split),
    sample.label !== null && tag(newLabel ? "label old" : "label", sample.label),
    newLabel && tag("new-label", newLabel),
    correction?.drop && tag("drop", "drop"),
    sample.kind && tag("label", sample.kind),
    sample.isLeak && tag("leak", "leak"),
  ].filter(Boolean);
}

function chatOf(turns) {
  const bubbles = turns.map(([speaker, text]) => {
    const className = ASKING.includes(speaker) ? "turn asks" : "turn";
    return element("div", {className}, element("b", {}, speaker), element("bdi", {}, text));
  });
  return element("div", {className: "chat"}, ...bubbles);
}

// Returns a player of the stored file. Where the browser cannot play a clip's encoding, it gets an MP3 of it.
function playerOf(sample, field) {
  const address = form => `samples/${sample.position}/${form}?${new URLSearchParams({field: field.field})}`;
  const player = element(field.player, {controls: true, preload: "metadata", src: address("stored")});
  const cannotPlay = () => player.replaceWith(element("p", {className: "warning"}, "The browser cannot play this."));
  player.onerror = () => {
    if (field.player !== "audio") return cannotPlay();
    player.onerror = cannotPlay;
    player.src = address("converted");
  };
  return player;
}

export function fieldOf(sample, field, {named = true, drawn = true} = {}) {
  const image = (drawn && field.drawn) || field.image;
  const isChat = field.turns?.length > 0;
  return element(
    "div",
    {className: "field"},
    image && element("img", {alt: visible(sample.key), src: `data:image/jpeg;base64,${image}`}),
    field.audio && element("audio", {controls: true, src: `data:audio/mpeg;base64,${field.audio}`}),
    field.player && playerOf(sample, field),
    named && element("b", {}, field.field),
    isChat ? chatOf(field.turns) : element("bdi", {}, field.text),
  );
}

// Returns a card for the grid. Its `fill` adds the previews, once they have been fetched.
export function cardOf(sample) {
  const key = element("p", {className: "key"}, sample.key);
  const card = element("article", {className: "sample waiting", tabIndex: 0}, key, element("p", {className: "tags"}));
  card.sample = sample;
  card.fill = fields => {
    const picture = fields.find(field => field.image);
    if (picture) card.prepend(fieldOf(sample, {...picture, text: ""}, {named: false}));
    card.append(...fields.filter(field => field !== picture).map(field => fieldOf(sample, field)));
  };
  return card;
}

// Returns a row for the table, with a cell for each of `columns`.
export function rowOf(sample, columns) {
  const cells = columns.map(() => element("td", {}));
  const heading = [element("td", {className: "key"}, sample.key), element("td", {className: "tags"})];
  const row = element("tr", {className: "sample waiting", tabIndex: 0}, ...heading, ...cells);
  row.sample = sample;
  row.fill = fields => {
    for (const field of fields) {
      const cell = cells[columns.indexOf(field.field)];
      (cell ?? heading[0]).append(fieldOf(sample, field, {named: !cell}));
    }
  };
  return row;
}

export function tableOf(columns, body) {
  const heads = ["Key", "Split and label", ...columns].map(name => element("th", {scope: "col"}, name));
  const table = element("table", {className: "listing"}, element("thead", {}, element("tr", {}, ...heads)), body);
  return element("div", {className: "wide"}, table);
}
