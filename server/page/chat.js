// The conversation, which lives in this tab alone.

import { describeModel, streamChat } from "./api.js";
import { assistantView, count, fitHeight, showReply, submitOnEnter, userView } from "./views.js";

const $ = (id) => document.getElementById(id);
const settings = $("settings").querySelector("form").elements;

const messages = [];
let running = null; // The AbortController of the reply that is coming.

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("messages").setAttribute("aria-busy", Boolean(running));
}

// Keeps the first `length` messages.
function truncate(length) {
  running?.abort();
  setRunning(null);
  for (const message of messages.splice(length)) message.view.remove();
  $("welcome").hidden = length > 0;
  showProblem("");
  $("message").focus();
}

function add(message, view) {
  messages.push(Object.assign(message, { view }));
  $("messages").append(view);
  $("welcome").hidden = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

// The page follows a reply, unless the reader has scrolled away.
function draw(reply) {
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  showReply(reply.view, reply);
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

function request() {
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  const system = settings.system.value.trim();
  const history = messages.map(({ role, content, thought }) => ({
    role,
    content,
    reasoning_content: thought || undefined,
  }));
  return {
    messages: system ? [{ role: "system", content: system }, ...history] : history,
    reasoning_effort: settings.effort.value || undefined,
    temperature: number(settings.temperature),
    max_tokens: number(settings.limit),
  };
}

async function receive(reply, chunks) {
  let frame = 0;
  for await (const chunk of chunks) {
    const { delta, finish_reason: finish } = chunk.choices[0];
    reply.thought += delta.reasoning_content ?? "";
    reply.content += delta.content ?? "";
    reply.report = chunk.gander;
    if (finish === "length") reply.ending = "out of tokens";
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      draw(reply);
    });
  }
}

// Replies to the first `length` messages, in place of all that follows them.
async function answer(length) {
  truncate(length);
  const controller = new AbortController();
  const chunks = streamChat(request(), controller.signal);
  const reply = { role: "assistant", content: "", thought: "", ending: "", isLive: true };
  add(reply, assistantView(reply, () => answer(length)));
  setRunning(controller);
  draw(reply);
  $("status").textContent = "Replying";
  try {
    await receive(reply, chunks);
  } catch (error) {
    reply.ending = controller.signal.aborted ? "stopped" : "failed";
    if (!controller.signal.aborted) showProblem(error.message);
  }
  reply.isLive = false;
  draw(reply);
  if (running !== controller) return;
  if (document.activeElement === $("stop")) $("message").focus();
  setRunning(null);
  $("status").textContent = reply.content || reply.ending;
}

function say(content, place = messages.length) {
  truncate(place);
  const message = { role: "user", content };
  add(message, userView(message, (edited) => say(edited, place)));
  answer(place + 1);
}

async function introduce() {
  const { id, context_length: context, gander: model } = await describeModel();
  const size = new Intl.NumberFormat("en", { notation: "compact" }).format(model.parameters);
  const memory = context ? `${count(context)} tokens of context` : "no limit on context";
  document.title = `${id} · gander`;
  $("model").textContent = id;
  $("facts").textContent = [model.architecture, `${size} parameters`, model.type, memory].join(" · ");
  if (!model.chat) showProblem("This model cannot chat: it has no chat template or no tokenizer.");
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  fitHeight($("message"));
  say(content);
});
submitOnEnter($("message"));
for (const opener of $("openers").children)
  opener.addEventListener("click", () => say(opener.textContent));
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => truncate(0));
$("open-settings").addEventListener("click", () => $("settings").showModal());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.target.closest("dialog, .editor")) running?.abort();
});
introduce().catch((error) => showProblem(error.message));
