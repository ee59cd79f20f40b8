// The conversations that this browser keeps. Each has a key of its own in localStorage, so that two
// tabs do not write over each other's. The API key is never among them.

const PREFIX = "gander.conversation.";

export function newConversation() {
  const [high, low] = crypto.getRandomValues(new Uint32Array(2));
  return { id: high.toString(36) + low.toString(36), messages: [] };
}

const isMessage = (message) =>
  ["user", "assistant"].includes(message?.role) && typeof message.content === "string";

// Gives null for one that is missing or damaged, and where the browser forbids storage.
export function load(id) {
  try {
    const stored = JSON.parse(localStorage.getItem(PREFIX + id));
    return stored.messages.length && stored.messages.every(isMessage) ? { ...stored, id } : null;
  } catch {
    return null;
  }
}

// The latest comes first.
export function loadAll() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    const all = keys.map((key) => load(key.slice(PREFIX.length))).filter(Boolean);
    return all.sort((a, b) => b.changed - a.changed);
  } catch {
    return [];
  }
}

// Returns whether the browser kept it.
export function save({ id, model, settings, messages }) {
  const kept = messages.map(({ role, content, thought, ending, report, isLive }) => ({
    role,
    content,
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

export function remove(id) {
  localStorage.removeItem(PREFIX + id);
}

// Calls `listener` with the id of each conversation that another tab changes.
export function watch(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}
