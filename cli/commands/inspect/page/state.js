// The size of the recurrent state, and of what each token adds to it and takes from it.

function lineChart(values, colour) {
  const svg = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const top = largest(values);
  const points = values.map((value, t) => `${t + .5},${Number.isFinite(value) ? 1 - value / (top || 1) : 0}`);
  const chart = svg("svg", { viewBox: `0 0 ${values.length} 1`, preserveAspectRatio: "none" });
  chart.append(svg("polygon", { points: `.5,1 ${points.join(" ")} ${values.length - .5},1` }),
    svg("polyline", { points: points.join(" ") }));
  return styled(element("div.line", element("span", number(top)), element("span", 0), chart), { color: colour });
}

const STATE_MEASURES = [
  { name: "state", title: "Size of the state", sign: 1, colour: "var(--accent)" },
  { name: "write", title: "Written", sign: 1, colour: "var(--accent)" },
  { name: "erase", title: "Erased", sign: -1, colour: "var(--beak)" },
];

// A row for each layer, or within one layer for each head.
function stateRows(name, layer) {
  const norms = (of, pick) => range(run.count).map((t) => pick(grid(name, of).row(t)));
  if (layer === null)
    return layersWith(name).reverse().map((of) =>
      ({ name: `layer ${of}`, values: norms(of, (heads) => Math.hypot(...heads)) }));
  return range(grid(name, layer).columns).map((head) =>
    ({ name: `head ${headNumber(head)}`, values: norms(layer, (heads) => heads[head]) }));
}

function stateCard({ name, title, sign, colour }, layer) {
  const rows = stateRows(name, layer);
  const spans = rows.map(({ values }) => [Math.min(...values.filter(Number.isFinite)), largest(values)]);
  const share = (value, [least, most]) => (value - least) / (most - least || 1);
  const together = range(run.count).map((t) => Math.hypot(...rows.map(({ values }) => values[t])));
  return element("div.card",
    element("div.bar", element("h3", title), legend("a row's least", "its most", 0, sign)),
    heatmap({
      title, rows: listAxis(rows.map((row) => row.name)), above: lineChart(together, colour),
      level: (row, t) => sign * share(rows[row].values[t], spans[row]),
      describe: (row, t) =>
        [placeOf(t), [rows[row].name, number(rows[row].values[t])], ["all rows", number(together[t])]],
    }));
}

function stateSection() {
  const layers = layersWith("state");
  if (!layers.length) return null;
  const cards = element("div.stack");
  const show = (layer) => cards.replaceChildren(...STATE_MEASURES
    .filter(({ name }) => layersWith(name).length).map((measure) => stateCard(measure, layer)));
  return section("state", "State",
    "Frobenius norms of the state after each token, and of the terms that the token adds and removes. " +
    "The line takes all rows together.",
    choices("Layer", [null, ...layers], (layer) => layer ?? "All", show), cards);
}
