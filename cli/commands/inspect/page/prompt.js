// The prompt, tinted by surprise, and what the model expects after the token in focus.

function guessesAt(layer, t) {
  const probabilities = grid("lens.probabilities", layer).row(t);
  return grid("lens.tokens", layer).row(t).map((id, i) => ({ id, probability: probabilities[i] }));
}

function promptSection() {
  const MOST_BITS = 20;
  const chance = (t) => grid("lens.next_probability", lastLayer).at(t - 1);
  const isPredicted = (t) => t > 0 && imageAt(t) < 0;
  const text = runningText(
    (word, t) => paint(word, isPredicted(t) ? .7 * Math.max(-1, Math.log2(chance(t)) / MOST_BITS) : 0),
    (t) => [placeOf(t), ["id", tokens[t]], ...isPredicted(t) ? [["was given", percent(chance(t))],
      ["rank", grid("lens.next_rank", lastLayer).at(t - 1)]] : []]);
  const next = element("div.card");
  focus.watchers.push((t) => next.replaceChildren(
    element("h3", `After ${placeOf(t)}`),
    element("div.guesses", guessesAt(lastLayer, t).flatMap(({ id, probability }) => [
      element("span", label(id)),
      styled(element("i"), { width: `${100 * probability}%` }),
      element("span", percent(probability)),
    ]))));
  const part = lastPosition + 1 - run.first < run.length && element("p.note",
    `These are positions ${run.first} to ${lastPosition}, of ${run.start} to ` +
    `${run.start + run.length - 1}. Choose others with --positions.`);
  const folded = run.count <= lastPosition - run.first && element("p.note",
    "An image (▣) is drawn as its last token, and attention to it is the sum over all its tokens.");
  return section("prompt", "Prompt", "Click a token, or use the arrow keys, to follow it through the page.",
    part, folded, element("div.pair",
      element("div.card", element("div.bar", element("h3", "Surprise"),
        legend("expected", `${MOST_BITS} bits`, 0, -.7)), text),
      next));
}
