// The parts that every view is made of. Text from the pool only ever becomes a text node.

const STATE_TINTS = {
  Claimed: "blue",
  Unclaimed: "green",
  Matched: "teal",
  Preempting: "red",
  Owner: "violet",
  Drained: "amber",
  Backfill: "olive",
  Other: "grey",
};
export const STATES = Object.keys(STATE_TINTS);
export const stateTint = (state) => STATE_TINTS[STATES.includes(state) ? state : "Other"];

/** Makes an element. `kind` is a tag and its classes, as in "p.quiet". */
export function make(kind, properties, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child !== null && child !== undefined));
  return element;
}

export function tinted(element, tint) {
  element.style.setProperty("--tint", `var(--${tint})`);
  return element;
}

export const badge = (text, tint) => tinted(make("span.badge", {}, text), tint);
export const quiet = (text) => make("p.quiet", {}, text);
export const link = (view, parameters, text) => make("a", { href: `#${view}?${new URLSearchParams(parameters)}` }, text);

export const card = (width, title, remark, ...content) =>
  make(`section.card.${width}`, {}, make("h2", {}, title, make("small", {}, remark)), ...content);

/** A heading that starts with # is of numbers, and one that starts with = of bars. */
export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return quiet(ifEmpty);
  const kinds = headings.map((heading) => ({ "#": ".number", "=": ".wide" })[heading[0]] ?? "");
  const head = headings.map((heading, at) => make(`th${kinds[at]}`, {}, heading.replace(/^[#=]/, "")));
  const cell = (value, at) => make(`td${kinds[at]}`, {}, typeof value === "number" ? number(value) : value);
  const body = rows.map((row) => make("tr", {}, row.map(cell)));
  return make("div.scroll", {}, make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, body)));
}

/** A whole ad, with its expressions as they are written. */
export function attributes(ad) {
  const written = (value) => typeof value === "string" && /^\/Expr\((.*)\)\/$/s.exec(value)?.[1] || JSON.stringify(value);
  const names = Object.keys(ad).sort((a, b) => a.localeCompare(b));
  const rows = names.map((name) => [name, make("code", {}, written(ad[name]))]);
  return table(["Attribute", "Value"], rows);
}

/** A stacked bar. `parts` are amounts with their tints, and `mark` is a limit to show. */
export function bar(parts, whole, mark) {
  const share = (amount) => `${100 * amount / (whole || 1)}%`;
  const element = make("div.bar");
  for (const [amount, tint] of parts) element.appendChild(tinted(make("i"), tint)).style.width = share(amount);
  if (typeof mark === "number") element.appendChild(make("b")).style.left = share(mark);
  return element;
}

/**
 * Submitting it puts the fields and `kept` into the page's address, which draws the view again.
 * A field is its placeholder, or a list of that and its choices.
 */
export function form(view, parameters, fields, action, kept = {}) {
  const inputs = Object.entries(fields).map(([name, field]) => {
    const [placeholder, ...choices] = [field].flat();
    const value = parameters.get(name) ?? "";
    if (choices.length === 0) return make("input", { name, placeholder, ariaLabel: placeholder, value, spellcheck: false });
    const options = choices.map((choice) => make("option", { selected: choice === value }, choice));
    return make("select", { name, ariaLabel: name }, make("option", { value: "" }, placeholder), options);
  });
  const onsubmit = (event) => {
    event.preventDefault();
    const filled = inputs.map((input) => [input.name, input.value.trim()]).filter(([, value]) => value);
    const address = `#${view}?${new URLSearchParams([...Object.entries(kept), ...filled])}`;
    if (address === location.hash) dispatchEvent(new Event("hashchange"));
    location.hash = address;
  };
  return make("form.controls", { onsubmit }, inputs, make("button", {}, action));
}

/** An element that shows what `draw` gives, or its error. `refresh` draws it again. */
export function pending(draw) {
  const element = make("div", {}, quiet("Asking…"));
  element.refresh = async () => {
    const content = await draw().catch((error) => make("p.error", {}, error.message));
    const keep = (part) => part !== null;
    const next = make("div", {}, [content].flat().filter(keep));
    // Replacing what has not changed would undo a selection, or a click that is under way.
    if (!next.isEqualNode(element)) element.replaceChildren(...next.childNodes);
  };
  element.refresh();
  return element;
}

export const number = (amount) => amount.toLocaleString("en", { maximumFractionDigits: Math.abs(amount) < 10 ? 2 : 0 });
export const seconds = (time) => time < 1 && time > 0 ? `${number(time * 1000)} ms` : `${number(time)} s`;
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const largest = (amounts) => amounts.reduce((most, amount) => Math.max(most, amount), 0);
