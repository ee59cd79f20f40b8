// The open conversation, and the list of the others.

import { streamChat } from "./api.js";
import { hasAttached, takeAttached } from "./attachments.js";
import { fetchModels, noteLoaded, pickedModel, pickModel } from "./models.js";
import * as store from "./store.js";
import { assistantView, fitHeight, listEntry, showProblem, showReply, submitOnEnter, userView } from "./views.js";

const $ = (id) => document.getElementById(id);
const settingsForm = $("settings").querySelector("form");
const settings = settingsForm.elements;

let conversation = store.newConversation();
let running = null; // The reply that is coming, and its AbortController.

// ---- The list ----

function showList() {
  const entry = (listed) =>
    listEntry(listed, {
      isOpen: listed.id === conversation.id,
      onOpen: () => switchTo(listed.id),
      onDelete: () => discard(listed.id),
    });
  $("conversations").replaceChildren(...store.loadAll().map(entry));
}

// The address names the open conversation, so that a reload returns to it.
function showAddress() {
  const fragment = conversation.messages.length ? `#${conversation.id}` : "";
  history.replaceState(null, "", location.pathname + location.search + fragment);
}

function setListOpen(isOpen) {
  document.body.classList.toggle("listing", isOpen);
  $("open-list").setAttribute("aria-expanded", isOpen);
}

function save() {
  if (!conversation.messages.length) return;
  conversation.model = pickedModel() ?? conversation.model;
  conversation.settings = Object.fromEntries(new FormData(settingsForm));
  store.save(conversation, showProblem);
  showAddress();
  showList();
}

// A new conversation keeps the model and the settings that are showing.
function show(stored) {
  conversation = stored ?? store.newConversation();
  if (stored) pickModel(stored.model);
  for (const [name, value] of Object.entries(stored?.settings ?? {}))
    if (settings[name]) settings[name].value = value;
  $("messages").replaceChildren();
  conversation.messages.forEach(addView);
  $("welcome").hidden = Boolean(stored);
  scrollToEnd();
  showAddress();
  showList();
}

function switchTo(id) {
  stop();
  showProblem("");
  show(store.load(id));
  setListOpen(false);
  $("message").focus();
}

function discard(id) {
  if (id === conversation.id) switchTo(null);
  store.remove(id);
  showList();
}

// ---- Messages ----

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function addView(message, place) {
  if (message.role === "user") {
    message.view = userView(message, (content, images) => say(content, images, place));
  } else {
    message.view = assistantView(message, () => answer(place));
    showReply(message.view, message);
  }
  $("messages").append(message.view);
}

function add(message) {
  addView(message, conversation.messages.push(message) - 1);
  $("welcome").hidden = true;
  scrollToEnd();
}

// Keeps the first `length` messages.
function truncate(length) {
  stop();
  for (const message of conversation.messages.splice(length)) message.view.remove();
  showProblem("");
  $("message").focus();
}

// The page follows a reply, unless the reader has scrolled away.
function draw(reply) {
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  showReply(reply.view, reply);
  if (follows) scrollToEnd();
}

// ---- Replies ----

function setRunning(value) {
  running = value;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("messages").setAttribute("aria-busy", Boolean(running));
}

function finish(ending) {
  const { reply, controller } = running;
  controller.abort();
  Object.assign(reply, { ending, isLive: false });
  if (document.activeElement === $("stop")) $("message").focus();
  setRunning(null);
  draw(reply);
  $("status").textContent = reply.content || ending;
  save();
}

function stop() {
  if (running) finish("stopped");
}

async function imagePart({ name, url }) {
  if (!(await url)) throw new Error(`The image ${name} is missing. Edit its message to remove it.`);
  return { type: "image_url", image_url: { url: await url } };
}

async function turnOf({ role, content, images, thought }) {
  const parts = await Promise.all((images ?? []).map(imagePart));
  return {
    role,
    content: parts.length ? [...parts, { type: "text", text: content }] : content,
    reasoning_content: thought || undefined,
  };
}

async function request(messages) {
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  const system = settings.system.value.trim();
  const turns = await Promise.all(messages.map(turnOf));
  return {
    model: pickedModel(),
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    reasoning_effort: settings.effort.value || undefined,
    temperature: number(settings.temperature),
    max_tokens: number(settings.limit),
  };
}

// Returns the reason why the reply ended.
async function receive(reply, chunks) {
  let frame = 0;
  let reason = null;
  for await (const chunk of chunks) {
    if (!reply.isLive) break;
    const { delta, finish_reason: given } = chunk.choices[0];
    reply.thought += delta.reasoning_content ?? "";
    reply.content += delta.content ?? "";
    reply.report = chunk.gander;
    reason ??= given;
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => draw(reply));
  }
  return reason;
}

// Replies to the first `length` messages, in place of all that follows them.
async function answer(length) {
  truncate(length);
  const earlier = [...conversation.messages];
  const controller = new AbortController();
  const reply = { role: "assistant", content: "", thought: "", ending: "", isLive: true };
  add(reply);
  setRunning({ reply, controller });
  save();
  $("status").textContent = "Replying";
  try {
    await fetchModels(() => conversation.model); // The first try may have failed.
    const asked = await request(earlier);
    const reason = await receive(reply, streamChat(asked, controller.signal));
    noteLoaded(asked.model);
    if (reply.isLive) finish(reason === "length" ? "out of tokens" : "");
  } catch (error) {
    if (!reply.isLive) return;
    finish("failed");
    showProblem(error.message);
  }
}

function say(content, images, place = conversation.messages.length) {
  truncate(place);
  add({ role: "user", content, images });
  answer(place + 1);
}

// ---- Controls ----

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || (!content.trim() && !hasAttached())) return;
  $("message").value = "";
  fitHeight($("message"));
  say(content, takeAttached());
});
submitOnEnter($("message"));
for (const opener of $("openers").children)
  opener.addEventListener("click", () => say(opener.textContent, takeAttached()));
$("stop").addEventListener("click", stop);
$("new").addEventListener("click", () => switchTo(null));
$("open-list").addEventListener("click", () => setListOpen(!document.body.matches(".listing")));
$("open-settings").addEventListener("click", () => $("settings").showModal());
$("settings").addEventListener("close", save);
$("model").addEventListener("change", save);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.target.closest("dialog, .editor")) stop();
});
addEventListener("pagehide", stop);
addEventListener("hashchange", () => switchTo(location.hash.slice(1)));
store.watch((id) => (id === conversation.id && !running ? show(store.load(id)) : showList()));

show(store.load(location.hash.slice(1)));
fetchModels(() => conversation.model ?? store.loadAll()[0]?.model).then(
  (canChat) => canChat || showProblem("No model here can chat: that takes a chat template and a tokenizer."),
  (error) => showProblem(error.message),
);
