// The images that will go with the next message. An image is { id, name, url }, where `url` is a
// promise of its data URL, or of null if it cannot be read.

import { takesImages } from "./models.js";
import { newId } from "./store.js";
import { showProblem, showThumbnails } from "./views.js";

const chooser = document.getElementById("chooser");
let attached = [];

function setAttached(images) {
  attached = images;
  showThumbnails(document.getElementById("attached"), attached, (kept) => {
    setAttached(kept);
    document.getElementById("message").focus();
  });
}

export const hasAttached = () => attached.length > 0;

export function takeAttached() {
  const images = attached;
  setAttached([]);
  return images;
}

function read(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  if (!takesImages()) {
    showProblem("This model cannot see images.");
    return;
  }
  const isImage = (file) => chooser.accept.split(",").includes(file.type);
  const others = files.filter((file) => !isImage(file)).map((file) => file.name);
  showProblem(others.length ? `Only PNG, JPEG and WebP images can be sent, so not ${others.join(", ")}.` : "");
  const added = files.filter(isImage).map((file) => ({ id: newId(), name: file.name, url: read(file) }));
  setAttached([...attached, ...added]);
  document.getElementById("message").focus();
}

document.getElementById("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = ""; // Otherwise the same file could not be chosen again.
});

// A spreadsheet copies a picture of the cells along with their text, which is pasted as usual.
document.getElementById("message").addEventListener("paste", ({ clipboardData }) => {
  const hasText = clipboardData.types.includes("text/plain");
  if (clipboardData.files.length && (takesImages() || !hasText)) attach([...clipboardData.files]);
});

// By default, the browser would leave the page to show a dropped file.
for (const type of ["dragover", "drop"])
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
