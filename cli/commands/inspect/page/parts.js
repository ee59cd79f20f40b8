// What the views are built from. Strings only ever become text nodes.

function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

const range = (n) => Array.from({ length: n }, (_, i) => i);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) =>
  values.reduce((most, value) => Number.isFinite(value) ? Math.max(most, Math.abs(value)) : most, 0);
const plural = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function number(value) {
  const size = Math.abs(value);
  if (!size || !Number.isFinite(size)) return String(value);
  return size < 1e-3 || size >= 1e5 ? value.toExponential(1) : String(+value.toPrecision(3));
}

const percent = (share) => share > 0 && share < 1e-3 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;

function section(id, title, lead, ...children) {
  const node = element("section", element("h2", title), element("p.lead", lead), ...children);
  node.id = id;
  return node;
}

const card = (title, ...children) => element("div.card", element("h3", title), ...children);

// A row of buttons, of which one is pressed. It starts by choosing `initial`.
function choices(title, options, textOfOption, choose, initial = options[0]) {
  const buttons = options.map((option) => {
    const button = element("button", textOfOption(option));
    button.onclick = () => {
      for (const other of buttons) other.ariaPressed = other === button;
      choose(option);
    };
    return button;
  });
  buttons[options.indexOf(initial)].onclick();
  return element("div.choices", element("span", title), buttons);
}

const tip = document.getElementById("tip");

// `describe` gives a title and pairs of a name and a value, or nothing.
function explain(node, describe) {
  node.onpointerleave = () => { tip.hidden = true; };
  node.onpointermove = (event) => {
    const [title, ...pairs] = describe(event) ?? [];
    tip.hidden = !title;
    if (!title) return;
    tip.replaceChildren(element("strong", title), ...pairs.flat().map((text) => element("span", text)));
    const { width, height } = tip.getBoundingClientRect(), { clientX: x, clientY: y } = event;
    tip.style.left = `${Math.max(4, x + 16 + width > innerWidth ? x - 16 - width : x + 16)}px`;
    tip.style.top = `${Math.max(4, y + 16 + height > innerHeight ? y - 16 - height : y + 16)}px`;
  };
  return node;
}

// The token that every view points at.
const focus = { token: run.count - 1, watchers: [] };

function focusOn(token) {
  focus.token = Math.max(0, Math.min(run.count - 1, token));
  document.body.style.setProperty("--focus", focus.token);
  for (const watch of focus.watchers) watch(focus.token);
}

// The prompt as running text. `tint` colours a token's element.
function runningText(tint, describe) {
  const words = range(run.count).map((t) => {
    const word = explain(element("span.token", wordAt(t)), () => describe(t));
    word.onclick = () => focusOn(t);
    return word;
  });
  const node = element("p.text", words.flatMap((word) =>
    word.textContent.endsWith("↵") ? [word, element("br")] : [word]));
  node.refresh = () => words.forEach((word, t) => {
    word.classList.toggle("focused", t === focus.token);
    tint(word, t);
  });
  focus.watchers.push(node.refresh);
  return node;
}
