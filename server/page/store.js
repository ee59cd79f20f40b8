// The conversations that this browser keeps. Each has a key of its own in localStorage, so that two
// tabs do not write over each other's. The API key is never among them.

import { loadImage, saveImages } from "./image_store.js";

const PREFIX = "gander.conversation.";

export function newId() {
  const [high, low] = crypto.getRandomValues(new Uint32Array(2));
  return high.toString(36) + low.toString(36);
}

export const newConversation = () => ({ id: newId(), messages: [] });

const isMessage = (message) =>
  ["user", "assistant"].includes(message?.role) &&
  typeof message.content === "string" &&
  (message.images ?? []).every((image) => typeof image.id === "string" && typeof image.name === "string");

const imagesOf = (messages) => messages.flatMap((message) => message.images ?? []);

// Gives null for one that is missing or damaged, and where the browser forbids storage.
function read(id) {
  try {
    const stored = JSON.parse(localStorage.getItem(PREFIX + id));
    return stored.messages.length && stored.messages.every(isMessage) ? { ...stored, id } : null;
  } catch {
    return null;
  }
}

// The same, and it begins to read the images.
export function load(id) {
  const stored = read(id);
  for (const image of imagesOf(stored?.messages ?? [])) image.url = loadImage(id, image.id);
  return stored;
}

// The latest comes first. Their images are not read.
export function loadAll() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    const all = keys.map((key) => read(key.slice(PREFIX.length))).filter(Boolean);
    return all.sort((a, b) => b.changed - a.changed);
  } catch {
    return [];
  }
}

function write({ id, model, settings, messages }) {
  const kept = messages.map(({ role, content, images, thought, ending, report, isLive }) => ({
    role,
    content,
    images: images?.map(({ id, name }) => ({ id, name })),
    thought,
    report,
    ending: isLive ? "stopped" : ending, // As it will have, if this copy is ever read.
  }));
  try {
    const stored = { changed: Date.now(), model, settings, messages: kept };
    localStorage.setItem(PREFIX + id, JSON.stringify(stored));
    return true;
  } catch {
    return false;
  }
}

const REFUSED = "not saved: the browser’s storage is full or turned off.";

// Stores the text at once, and the images soon after. `onFailure` gets a sentence for the user.
export function save(conversation, onFailure) {
  const images = imagesOf(conversation.messages);
  if (!write(conversation)) onFailure(`This conversation is ${REFUSED}`);
  else
    saveImages(conversation.id, images).then((isSaved) => {
      if (!isSaved && images.length) onFailure(`The latest images are ${REFUSED}`);
    });
}

export function remove(id) {
  saveImages(id, []);
  localStorage.removeItem(PREFIX + id);
}

// Calls `listener` with the id of each conversation that another tab changes.
export function watch(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}
