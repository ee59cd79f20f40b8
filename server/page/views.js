// How messages and the list of conversations look. Here, text only ever goes into text nodes.

import { copyOnClick } from "./clipboard.js";
import { renderMarkdown } from "./markdown.js";

const GAPS = {
  none: "Nothing had to be computed.",
  new: "The rest is new.",
  diverged: "From there on, the prompt differs from all earlier ones.",
  no_snapshot: "More matched, but no state was kept there. Now one is.",
  evicted: "More matched, but that state was evicted.",
  uncached: "The cache is off.",
};

export const count = (number) => number.toLocaleString("en");

function instantiate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

export function showProblem(text) {
  const problem = document.getElementById("problem");
  problem.textContent = text;
  problem.hidden = !text;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  const borders = textarea.offsetHeight - textarea.clientHeight;
  textarea.style.height = `${textarea.scrollHeight + borders}px`;
}

// On a touch screen Enter starts a line, since there is no Shift to hold.
export function submitOnEnter(textarea) {
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("keydown", (event) => {
    const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (!sends || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

// With `onRemove`, each image has a button, which calls it with the other images.
export function showThumbnails(list, images, onRemove) {
  const thumbnail = (image) => {
    const item = instantiate("thumbnail");
    const [picture, remove] = item.children;
    picture.alt = picture.title = image.name;
    image.url.then((url) => (url ? (picture.src = url) : (picture.alt = `${image.name} is missing`)));
    remove.hidden = !onRemove;
    remove.setAttribute("aria-label", `Remove ${image.name}`);
    remove.addEventListener("click", () => onRemove(images.filter((other) => other !== image)));
    return item;
  };
  list.replaceChildren(...images.map(thumbnail));
}

export function listEntry(conversation, { isOpen, onOpen, onDelete }) {
  const entry = instantiate("list-entry");
  const [open, remove] = entry.children;
  const { content, images } = conversation.messages[0];
  const title = (content.trim() || (images?.[0]?.name ?? "")).slice(0, 80).replace(/\s+/g, " ");
  open.textContent = open.title = title;
  open.setAttribute("aria-current", isOpen);
  open.addEventListener("click", onOpen);
  remove.setAttribute("aria-label", `Delete “${title}”`);
  remove.addEventListener("click", () => confirm(`Delete “${title}”?`) && onDelete());
  return entry;
}

export function userView(message, onEdit) {
  const view = instantiate("user-message");
  const [text, actions, editor] = view.querySelectorAll(":scope > div, form");
  const [edit, textarea] = view.querySelectorAll(".edit, textarea");
  const list = view.querySelector(".images");
  const images = message.images ?? [];
  let kept = images; // Those that the editor has left.
  text.textContent = message.content;
  showThumbnails(list, images);

  function keep(left) {
    kept = left;
    showThumbnails(list, kept, editor.hidden ? null : keep);
    textarea.required = !kept.length;
    (editor.hidden ? edit : textarea).focus();
  }
  function setEditing(isEditing) {
    text.hidden = actions.hidden = isEditing;
    editor.hidden = !isEditing;
    textarea.value = message.content;
    fitHeight(textarea);
    keep(images);
  }
  edit.addEventListener("click", () => setEditing(true));
  view.querySelector(".cancel").addEventListener("click", () => setEditing(false));
  editor.addEventListener("keydown", (event) => event.key === "Escape" && setEditing(false));
  editor.addEventListener("submit", (event) => {
    event.preventDefault();
    if (textarea.value.trim() || kept.length) onEdit(textarea.value, kept);
  });
  submitOnEnter(textarea);
  return view;
}

export function assistantView(message, onRegenerate) {
  const view = instantiate("assistant-message");
  copyOnClick(view.querySelector(".copy"), () => message.content);
  view.querySelector(".regenerate").addEventListener("click", onRegenerate);
  return view;
}

function showReport(view, report) {
  const { reply_tokens: tokens, reused_tokens: reused, prompt_tokens: prompt } = report;
  const figures = [`${count(tokens)} ${tokens === 1 ? "token" : "tokens"}`];
  if (tokens > 1) figures.push(`${((tokens - 1) / report.reply_seconds).toFixed(1)} tok/s`);
  figures.push(`first in ${(report.wait_seconds + report.prompt_seconds).toFixed(2)} s`);
  view.querySelector(".speed").textContent = figures.join(" · ");

  const reuse = view.querySelector(".reuse");
  reuse.hidden = false;
  reuse.title = GAPS[report.gap] ?? "";
  reuse.firstChild.value = reused / prompt;
  reuse.lastChild.textContent = `${count(reused)} of ${count(prompt)} prompt tokens reused`;
}

export function showReply(view, reply) {
  view.classList.toggle("live", Boolean(reply.isLive));
  view.querySelector("details").hidden = !reply.thought;
  view.querySelector("summary").textContent =
    reply.isLive && !reply.content ? "Thinking…" : "Reasoning";
  const thought = view.querySelector(".thought");
  if (thought.textContent !== reply.thought) thought.textContent = reply.thought;
  renderMarkdown(view.querySelector(".text"), reply.content);
  view.querySelector(".ending").textContent = reply.ending;
  if (reply.report) showReport(view, reply.report);
}
