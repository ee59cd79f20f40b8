// The experts that each token was sent to.

function routingCard(layer) {
  const chosen = grid("experts", layer), weights = grid("expert_weights", layer);
  const loads = new Map();
  for (const expert of chosen.values) loads.set(expert, (loads.get(expert) ?? 0) + 1);
  const experts = [...loads.keys()].sort((a, b) => a - b);
  const heaviest = largest(weights.values) || 1, busiest = Math.max(...loads.values());
  const weight = (row, t) => {
    const slot = chosen.row(t).indexOf(experts[row]);
    return slot < 0 ? 0 : weights.at(t, slot);
  };
  const bars = element("div.loads", experts.map((expert) =>
    styled(element("i"), { width: `${100 * loads.get(expert) / busiest}%` })));
  const title = `Layer ${layer} uses ${experts.length} of ${plural(run.model.experts, "expert")}, ` +
    `${chosen.columns} for each token`;
  return element("div.card",
    element("div.bar", element("h3", title), legend("0", `weight ${number(heaviest)}`)),
    heatmap({
      title, rows: listAxis(experts.map((expert) => `expert ${expert}`)), beside: bars,
      level: (row, t) => weight(row, t) / heaviest,
      describe: (row, t) => [placeOf(t),
        ...chosen.row(t).map((expert, slot) => [`expert ${expert}`, number(weights.at(t, slot))]),
        [`load of expert ${experts[row]}`, plural(loads.get(experts[row]), "token")]],
    }));
}

function routingSection() {
  const layers = layersWith("experts");
  if (!layers.length) return null;
  const holder = element("div");
  return section("routing", "Experts",
    "The weight that the router gives each expert at each token. The bars count an expert's tokens.",
    choices("Layer", layers, (layer) => layer, (layer) => holder.replaceChildren(routingCard(layer))), holder);
}
