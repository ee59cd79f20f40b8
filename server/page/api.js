// Calls the server, and asks for its key when it wants one.

const KEY = "gander.key"; // Kept for this tab alone.

function askForKey(wasRefused) {
  const dialog = document.getElementById("key-dialog");
  const input = document.getElementById("key");
  document.getElementById("key-note").textContent = wasRefused
    ? "That key was refused. Try another."
    : "It is the one that the server was started with.";
  input.value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const close = () => resolve(dialog.returnValue ? input.value.trim() : null);
    dialog.addEventListener("close", close, { once: true });
  });
}

// A header carries bytes, which fetch() takes as one character each.
function authorization(key) {
  const bytes = new TextEncoder().encode(`Bearer ${key}`);
  return key ? { Authorization: String.fromCharCode(...bytes) } : {};
}

async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "Content-Type": "application/json", ...authorization(key) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server is out of reach.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const given = response.status === 401 ? await askForKey(key !== null) : null;
    if (given === null) throw new Error(body?.error?.message ?? `Status ${response.status}.`);
    sessionStorage.setItem(KEY, given);
  }
}

export async function listModels() {
  const response = await call("v1/models");
  return (await response.json()).data;
}

// Yields the chunks of a chat completion.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}
