// The errors against a reference, by layer and position.

const QUANTITIES = {
  "error.embedding": "Embedding", "error.latent": "Latent", "error.keys": "Keys", "error.values": "Values",
  "error.state": "State", "error.resid_mid": "Residual after attention",
  "error.resid_post": "Residual after the layer", "error.logits": "Logits",
};

function verdict() {
  const { departure, difference } = run;
  const errorOf = (text) => text === "inf" ? Infinity : +text;
  const where = ({ name, position, token, error }) => [element("code", textOf(name)),
    ` at position ${position}, ${quote(token)}, with an error of ${number(errorOf(error))}`];
  const limit = number(run.tolerance);
  if (!departure)
    return element("div.card.verdict", element("h3", difference ? "Nothing departs" : "Every value is the same"),
      difference && element("p", `No error is above ${limit}. The first difference is in `, where(difference), "."));
  const layer = departure.layer === null ? "" : `Layer ${departure.layer} departs first: `;
  const quantity = QUANTITIES[departure.grid].toLowerCase();
  const same = difference.name === departure.name && difference.position === departure.position;
  return element("div.card.verdict.departs",
    element("h3", layer ? layer + quantity : `First to depart: the ${quantity}`),
    element("p", `The first error above ${limit} is in `, where(departure), "."),
    !same && element("p.aside", "The first difference of any size is in ", where(difference), "."));
}

function errorCard(name, scale) {
  const layers = layersWith(name).reverse(), firsts = grid("compared_tokens").values;
  const position = (column) => run.start + column * run.span;
  const columns = { count: firsts.length, number: position,
    name: (column) => run.span > 1 ? position(column) : label(firsts[column]) };
  const error = (row, column) => grid(name, layers[row]).at(0, column);
  const { departure } = run;
  const marks = departure?.grid !== name ? [] : styled(element("div.mark"), {
    "--x": Math.floor((departure.position - run.start) / run.span), "--y": layers.indexOf(departure.layer) });
  const worst = Math.max(...layers.map((layer) => Math.max(...grid(name, layer).values)));
  const rowName = (layer) => layer === null ? "" : `layer ${layer}`;
  const stretch = (column) => run.span === 1 ? `${quote(firsts[column])} at ${position(column)}`
    : `The worst of positions ${position(column)} to ${Math.min(position(column + 1), run.start + run.length) - 1}`;
  return element("div.card",
    element("div.bar", element("h3", QUANTITIES[name]), element("span.aside", `at most ${number(worst)}`)),
    heatmap({
      title: QUANTITIES[name], rows: listAxis(layers.map(rowName)), columns, marks,
      level: (row, column) => scale.level(error(row, column)),
      describe: (row, column) => [stretch(column), [rowName(layers[row]) || "error", number(error(row, column))]],
      pick: (_, column) => focusOn(positions.filter((drawn) => drawn < position(column)).length),
    }));
}

// Logarithmic, over the errors that occur: green up to the tolerance, and amber beyond it.
function errorScale() {
  const errors = run.grids.filter(({ name }) => name in QUANTITIES)
    .flatMap(({ name, layer }) => grid(name, layer).row(0));
  const band = (inside, from, to) => {
    const found = errors.filter((error) => inside(error) && error > 0 && error < Infinity);
    const high = largest(found), low = found.reduce((least, error) => Math.min(least, error), high);
    const share = (error) => high > low ? Math.min(1, Math.log(error / low) / Math.log(high / low)) : 1;
    return { level: (error) => from + (to - from) * share(error),
      legend: found.length > 0 && legend(number(low), number(high), from, to) };
  };
  const within = band((error) => error <= run.tolerance, .06, .45);
  const beyond = band((error) => error > run.tolerance, -.3, -1);
  return { level: (error) => error && (error > run.tolerance ? beyond : within).level(error),
    legends: [within.legend, beyond.legend] };
}

function comparisonSection() {
  if (!run.reference) return null;
  const scale = errorScale(), against = run.against.map(textOf).join(", ");
  const names = Object.keys(QUANTITIES).filter((name) => layersWith(name).length);
  const [ends, inner] = [true, false].map((isEnd) => names.filter((name) => !!grid(name) === isEnd));
  const cards = (list) => list.map((name) => errorCard(name, scale));
  return section("comparison", "Comparison",
    `Against ${against}. An error is the sum of squared differences at one token, as a share of the ` +
    `reference's sum of squares. Amber is above the tolerance of ${number(run.tolerance)}.`,
    run.span > 1 && element("p.note",
      `All ${plural(run.length, "token")} were compared. Each column has the worst of ${run.span}.`),
    verdict(), element("div.bar", facts(run.reference, "Reference"), element("div.legends", scale.legends)),
    element("div.tiles", cards(inner), element("div.stack", cards(ends))));
}
