// The choice among the server's models.

import { listModels } from "./api.js";
import { count } from "./views.js";

const picker = document.getElementById("model");
let models = [];

// The server cannot tell of a model whose file it could not read, and trying it shows the reason.
const mayChat = (model) => model.gander.chat || !model.gander.architecture;
const current = () => models.find((model) => model.id === picker.value);

export const takesImages = () => Boolean(current()?.architecture.input_modalities.includes("image"));

function describe() {
  const { id, context_length: context, gander: model } = current();
  const size = new Intl.NumberFormat("en", { notation: "compact" }).format(model.parameters);
  const memory = context ? `${count(context)} tokens of context` : "no limit on context";
  const facts = model.architecture ? [model.architecture, `${size} parameters`, model.type, memory] : [];
  if (!model.loaded) facts.push("loads with the first message");
  document.getElementById("attach").hidden = !takesImages();
  document.title = `${id} · gander`;
  document.getElementById("facts").textContent = facts.join(" · ");
}

// Picks the model of that name if it is served, and otherwise the one that can answer soonest. An
// embedding model often keeps its base model's template, though it no longer talks.
export function pickModel(name) {
  const usable = models.filter(mayChat);
  const talkers = usable.filter(({ gander }) => gander.chat && !gander.pooling);
  const model =
    usable.find(({ id }) => id === name) ??
    talkers.find(({ gander }) => gander.loaded) ??
    talkers[0] ??
    usable[0] ??
    models[0];
  if (!model) return;
  picker.value = model.id;
  describe();
}

export const pickedModel = () => picker.value || undefined;

export function noteLoaded(name) {
  for (const model of models) model.gander.loaded ||= model.id === name;
  if (current()) describe();
}

function offer(listed, wanted) {
  models = listed;
  const option = (model) => Object.assign(new Option(model.id, model.id), { disabled: !mayChat(model) });
  picker.replaceChildren(...models.map(option));
  picker.disabled = models.length < 2;
  pickModel(wanted);
}

// Fills the picker, unless that is done. Returns whether any model can chat.
export async function fetchModels(getWanted) {
  if (!models.length) offer(await listModels(), getWanted());
  return models.some(mayChat);
}

picker.addEventListener("change", describe);
