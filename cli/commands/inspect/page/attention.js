// Attention, or what stands for it in a recurrent layer, head by head.

// A map is a triangle. Each row has the sum over the keys that are not drawn, and then those that are.
function attentionMap(layer, head) {
  const softmax = grid("attention", layer), stored = softmax ?? grid("effective_attention", layer);
  const cell = (query, i) => stored.at(head, query * (query + 3) / 2 + i);
  const weight = (query, key) => key > query ? null : cell(query, 1 + key);
  // Effective weights have no unit, so each row is drawn against its own largest.
  const scales = range(run.count).map((query) =>
    softmax ? 1 : largest(range(query + 1).map((key) => weight(query, key))) || 1);
  const level = (query, key) => {
    const share = weight(query, key) / scales[query];
    return key > query ? null : softmax ? Math.sqrt(share) : share;
  };
  const earlier = (query) => softmax
    ? `Tokens before ${run.first} get ${percent(cell(query, 0))}.`
    : `The state from before ${run.firstObserved < run.first ? `position ${run.firstObserved}` : "these tokens"}` +
      ` adds a vector of size ${number(grid("carried", layer).at(query, head))}` +
      ` to a read-out of size ${number(grid("read_out", layer).at(query, head))}.`;
  const describe = (query, key) => key > query ? null : [placeOf(query), ["reads", placeOf(key)],
    ["weight", (softmax ? percent : number)(weight(query, key))]];
  return { softmax, level, earlier, describe };
}

function attentionSection() {
  const layers = layersWith("attention", "effective_attention");
  if (!layers.length) return null;
  const thumbnails = element("div"), large = element("div.card");
  const title = element("h3"), earlier = element("p.aside");
  const pictures = run.pictures.map(pictureCard);
  let map, chosenHead = 0;
  const text = runningText((word, t) => {
    paint(word, map.level(focus.token, t) ?? 0);
    word.classList.toggle("unseen", t > focus.token);
  }, (t) => map.describe(focus.token, t));
  const showFocus = () => {
    title.textContent = `What ${placeOf(focus.token)} reads`;
    const fromState = !map.softmax && largest(grid("carried", map.layer).values) > 0;
    earlier.textContent = run.first || fromState ? map.earlier(focus.token) : "";
    for (const picture of pictures) picture.show(map);
  };
  focus.watchers.push(showFocus);

  const showHead = (head) => {
    map = head;
    chosenHead = head.index;
    const name = `Layer ${map.layer}, head ${headNumber(map.index)}`;
    large.replaceChildren(
      element("div.bar", element("h3", name), map.softmax ? legend("0%", "100%, by square root")
        : legend("−", "+, against the row's largest", -1, 1)),
      heatmap({ title: name, rows: tokenAxis, level: map.level, describe: map.describe, pick: focusOn, square: true }));
    text.refresh();
    showFocus();
  };
  const showLayer = (layer) => {
    const { rows } = grid("attention", layer) ?? grid("effective_attention", layer);
    const heads = range(rows).map((index) => ({ layer, index, ...attentionMap(layer, index) }));
    const picker = choices("", heads,
      (head) => [raster(run.count, run.count, head.level), element("span", headNumber(head.index))],
      showHead, heads[chosenHead] ?? heads[0]);
    picker.classList.add("heads");
    thumbnails.replaceChildren(card(heads[0].softmax ? "Heads" : "Heads of the recurrence", picker));
  };

  const recurrent = layersWith("effective_attention");
  const mixed = recurrent.length && recurrent.length < layers.length;
  const picker = choices("Layer", layers,
    (layer) => mixed && recurrent.includes(layer) ? `${layer} ↻` : layer, showLayer);
  const lead = "Each row is a token, and its cells show how much it takes from each token so far." +
    (recurrent.length ? ` In a recurrent layer${mixed ? " (↻)" : ""} this is effective attention: ` +
      "the exact weight of each value in the read-out, which can be negative." : "");
  return section("attention", "Attention", lead,
    run.mapStride > 1 && element("p.note",
      `To keep the page small, one layer in ${run.mapStride} is drawn here. Choose others with --layers.`),
    run.heads.length > 0 && element("p.note", "These are the heads that --heads chose."),
    run.pictures[0]?.index > 0 && element("p.note",
      `Only the last ${run.pictures.length} images are drawn. For earlier ones, end --positions sooner.`),
    picker, element("div.pair", element("div.stack", pictures, large),
      element("div.stack", thumbnails, element("div.card", title, text, earlier))));
}
