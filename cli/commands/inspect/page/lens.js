// The logit lens: a table of each layer's likeliest token.

function lensSection() {
  const layers = layersWith("lens.tokens").reverse();
  const rank = (layer, t) => grid("lens.next_rank", layer).at(t);
  const entropy = (layer, t) => grid("lens.entropy", layer).at(t) / Math.LN2;
  const guess = (layer, t) => label(grid("lens.tokens", layer).at(t));
  const agrees = (layer, t) => grid("lens.tokens", layer).at(t) === grid("lens.tokens", lastLayer).at(t);
  const mostBits = largest(layers.map((layer) => largest(grid("lens.entropy", layer).values))) / Math.LN2;
  const modes = [
    { name: "Its guess", text: guess, legend: ["0%", "100%"],
      ramp: (layer, t) => agrees(layer, t) ? "green" : "stone",
      level: (layer, t) => grid("lens.probabilities", layer).at(t) },
    { name: "Rank of what came next", text: (layer, t) => rank(layer, t) || "", legend: ["10,000th", "1st"],
      level: (layer, t) => rank(layer, t) && Math.max(0, 1 - Math.log10(rank(layer, t)) / 4) },
    { name: "Entropy", text: (layer, t) => entropy(layer, t).toFixed(1),
      legend: ["0", `${number(mostBits)} bits`, 0, -1], level: (layer, t) => -entropy(layer, t) / mostBits },
  ];

  const heads = range(run.count).map((t) => element("th", labelAt(t)));
  const cells = layers.map(() => range(run.count).map(() => element("td")));
  const table = element("table",
    element("thead", element("tr", element("th", "layer"), heads)),
    element("tbody", layers.map((layer, row) => element("tr", element("th", layer), cells[row]))));
  const tokenOf = ({ target }) => (target.cellIndex ?? 0) - 1;
  table.onclick = (event) => tokenOf(event) >= 0 && focusOn(tokenOf(event));
  explain(table, (event) => {
    const t = tokenOf(event), layer = layers[event.target.parentNode.rowIndex - 1];
    return t < 0 || layer === undefined ? null : [`Layer ${layer}, after ${placeOf(t)}`,
      ...guessesAt(layer, t).map(({ id, probability }) => [quote(id), percent(probability)]),
      ...rank(layer, t) ? [[`${quote(tokens[t + 1])} came next`, `rank ${rank(layer, t)}`]] : []];
  });

  const scroller = element("div.lens", table), key = element("div");
  focus.watchers.push((t) => {
    heads.forEach((head, i) => head.classList.toggle("focused", i === t));
    const { offsetLeft: left, offsetWidth: width } = heads[t];
    scroller.scrollLeft = Math.min(left - width,
      Math.max(scroller.scrollLeft, left + width - scroller.clientWidth));
  });
  const show = (mode) => {
    key.replaceChildren(legend(...mode.legend));
    layers.forEach((layer, row) => cells[row].forEach((cell, t) => {
      cell.textContent = mode.text(layer, t);
      cell.classList.toggle("right", rank(layer, t) === 1);
      paint(cell, mode.level(layer, t), mode.ramp?.(layer, t));
    }));
  };
  const part = layers.length < run.model.layers && element("p.note",
    `These are the layers that --layers chose, and the last of all ${run.model.layers}.`);
  return section("lens", "Logit lens",
    "What the model would say after each token if it ended at each layer. " +
    "Green guesses are the same as the last layer's, and bold ones came true.", part,
    element("div.card", element("div.bar", choices("Show", modes, (mode) => mode.name, show), key), scroller));
}
