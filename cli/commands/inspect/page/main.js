function facts(model, title) {
  const millions = model.parameters / 1e6;
  const device = [model.device, model.isa].map(textOf).filter(Boolean).join(" ");
  return element("p.facts", title && element("b", title), [
    textOf(model.architecture), plural(model.layers, "layer"),
    `${millions < 1000 ? `${number(millions)} M` : `${number(millions / 1000)} B`} parameters`,
    textOf(model.type), device, model.exact ? "exact" : "fast",
  ].map((fact) => element("span", fact)));
}

function drawPage() {
  readRamps();
  focus.watchers = [];
  const sections = [comparisonSection, promptSection, lensSection, attentionSection, stateSection, routingSection]
    .map((make) => make()).filter(Boolean);
  document.querySelector("main").replaceChildren(facts(run.model), ...sections);
  document.querySelector("nav").replaceChildren(...sections.map(({ id, firstChild }) =>
    Object.assign(element("a", firstChild.textContent), { href: `#${id}` })));
  focusOn(focus.token);
}

const modelName = textOf(run.model.name).replace(/\/+$/, "").split("/").pop();
document.querySelector("h1").textContent = modelName;
document.title = `${modelName} · gander inspect`;
matchMedia("(prefers-color-scheme: dark)").onchange = drawPage;
addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.metaKey || event.ctrlKey) return;
  event.preventDefault();
  focusOn(focus.token + step);
});
drawPage();
