// The little Markdown that a reply needs to be read: code, headings and bold. It is built from text
// nodes, and there are no links or images, so nothing that a model writes can run or load.

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function inline(tag, text) {
  const node = element(tag);
  text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).forEach((run, index) => {
    if (index % 2 === 0) node.append(run);
    else if (run.startsWith("`")) node.append(element("code", run.slice(1, -1)));
    else node.append(element("strong", run.slice(2, -2)));
  });
  return node;
}

function* blocks(text) {
  let lines = [];
  let fence = null;
  function* finish() {
    const gathered = lines.join("\n");
    if (fence) yield element("pre", element("code", gathered));
    else if (gathered) yield inline("p", gathered);
    lines = [];
  }
  for (const line of text.split("\n")) {
    const mark = /^ *(`{3,})[^`]*$/.exec(line)?.[1];
    const heading = /^#{1,6} (.*)/.exec(line)?.[1];
    if (fence ? mark === line.trim() && mark.length >= fence.length : mark) {
      yield* finish();
      fence = fence ? null : mark;
    } else if (fence || (line.trim() && !heading)) {
      lines.push(line);
    } else {
      yield* finish();
      if (heading) yield inline("h4", heading);
    }
  }
  yield* finish();
}

// Blocks that have not changed stay, and with them whatever the reader has selected.
export function renderMarkdown(container, text) {
  let shown = container.firstChild;
  for (const block of blocks(text)) {
    const next = shown?.nextSibling;
    if (!shown) container.append(block);
    else if (!shown.isEqualNode(block)) shown.replaceWith(block);
    shown = next;
  }
  while (shown?.nextSibling) shown.nextSibling.remove();
  shown?.remove();
}
