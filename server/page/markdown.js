// Shows a reply's Markdown. Nothing that a model writes can run or load, for three separate reasons:
// marked is set to make no links, images or raw HTML; DOMPurify keeps only the tags listed here; and
// the policy in page.c forbids all but the page's own files.

import { copyOnClick } from "./clipboard.js";
import { drawFormula, mathsExtensions } from "./maths.js";

const { marked, DOMPurify } = window; // A build may lack them.

const ALLOWED = {
  ALLOWED_TAGS: [
    ...["p", "br", "hr", "blockquote", "pre", "code", "strong", "em", "del", "span"],
    ...["h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li"],
    ...["table", "thead", "tbody", "tr", "th", "td"],
  ],
  ALLOWED_ATTR: ["align", "class", "start"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const escape = (text) => text.replace(/[&<>"']/g, (c) => `&#${c.charCodeAt(0)};`);
const findNothing = () => undefined;

// An address is shown as text, so that the reader sees where it leads.
function withAddress(text, address) {
  return address ? `${text} (${escape(address)})` : text;
}

// Markdown drops the cells that a row has too many, and models leave the bars of `a || b` and $|x|$
// unescaped. So such a row loses the bars in its code and formulas first, and then its last ones.
function fitRow(row, columns) {
  const INNER_BAR = /(?<=[^\\])\|(?!\s*$)/g;
  const fits = (text) => (text.match(INNER_BAR)?.length ?? 0) < columns;
  if (fits(row.trim())) return row;
  let bars = 0;
  return row
    .trim()
    .replace(/`[^`]+`|\$(?!\s)[^$]+(?<!\s)\$|\\\(.+?\\\)/g, (span) => span.replace(INNER_BAR, "\\|"))
    .replace(INNER_BAR, (bar) => (++bars < columns ? bar : "\\|"));
}

function wholeTable(source) {
  const read = (text) => marked.Tokenizer.prototype.table.call(this, text);
  const table = read(source);
  if (!table) return undefined;
  const rows = table.raw.split("\n").map((row) => fitRow(row, table.header.length));
  return { ...read(rows.join("\n")), raw: table.raw };
}

marked?.use({
  breaks: true,
  headerIds: false,
  tokenizer: {
    ...Object.fromEntries(["html", "tag", "def", "autolink", "url"].map((name) => [name, findNothing])),
    table: wholeTable,
    // A formula's lone "=" must not underline a heading. False leaves the matter to marked.
    lheading: (source) => (/^.+\n *[=-]{3}/.test(source) ? false : undefined),
  },
  renderer: {
    link: (address, title, text) => withAddress(text, address),
    image: (address, title, text) => withAddress(text, address),
    checkbox: (isChecked) => (isChecked ? "☑ " : "☐ "),
    heading(text, level) {
      const tag = `h${Math.min(level + 3, 6)}`; // The page's own headings have the first three.
      return `<${tag}>${text}</${tag}>`;
    },
  },
  extensions: [
    ...mathsExtensions(escape),
    {
      name: "cell-break", // Markdown has no other way to begin a line in a table's cell.
      level: "inline",
      tokenizer(source) {
        const raw = /^<br ?\/?>/.exec(source)?.[0];
        return raw && { type: "br", raw };
      },
    },
  ],
});

function addCopyButton(pre) {
  const frame = document.getElementById("code-block").content.firstElementChild.cloneNode(true);
  const language = /^language-(.*)/.exec(pre.firstChild.className);
  frame.querySelector(".language").textContent = language?.[1] ?? "";
  copyOnClick(frame.querySelector("button"), () => pre.textContent.replace(/\n$/, ""));
  pre.replaceWith(frame);
  frame.append(pre);
}

function plainBlock(source) {
  return Object.assign(document.createElement("div"), { className: "plain", textContent: source });
}

function markdownBlock(token) {
  const block = document.createElement("div");
  block.append(DOMPurify.sanitize(marked.parser([token]), ALLOWED));
  block.querySelectorAll(".maths").forEach(drawFormula);
  block.querySelectorAll("pre").forEach(addCopyButton);
  return block;
}

const sources = new WeakMap(); // Of each block that is shown.

// Blocks that have not changed stay, and with them whatever the reader has selected.
function showBlocks(container, tokens, draw) {
  tokens.forEach((token, index) => {
    const shown = container.children[index];
    if (sources.get(shown) === token.raw) return;
    const block = draw(token);
    sources.set(block, token.raw);
    if (shown) shown.replaceWith(block);
    else container.append(block);
  });
  while (container.children.length > tokens.length) container.lastChild.remove();
}

export function renderMarkdown(container, text) {
  try {
    if (marked && DOMPurify?.isSupported) {
      const tokens = marked.lexer(text).filter((token) => token.type !== "space");
      showBlocks(container, tokens, markdownBlock);
      return;
    }
  } catch (error) {
    console.warn(error); // Thousands of nested quotations overflow marked's stack.
  }
  showBlocks(container, text ? [{ raw: text }] : [], (token) => plainBlock(token.raw));
}
