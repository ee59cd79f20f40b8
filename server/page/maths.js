// Formulas: finding them in Markdown, and drawing them with KaTeX.

const DISPLAYED = String.raw`\$\$([^]+?)\$\$|\\\[([^]+?)\\\]`;
// Between single dollars, a formula has no space at either end and no digit after it. That tells it
// from prices, as in "$5 or $10".
const INLINE = String.raw`\\\(([^]+?)\\\)|\$(?!\s)((?:\\.|[^\\$\n\x60])+?)(?<!\s)\$(?!\d)`;

// A few macros can expand without end, and some versions of KaTeX do not count them all.
const DEFINES_A_MACRO = /\\(?:[egx]?def|(?:future)?let|(?:new|renew|provide)command)(?![a-zA-Z])/;
const LONGEST_FORMULA = 10000;

// An extension for marked, which leaves the source of each formula in an element of class `kind`.
function extension(level, kind, start, pattern, escape) {
  return {
    name: `${level}-${kind}`,
    level,
    start: (source) => start.exec(source)?.index,
    tokenizer(source) {
      const match = pattern.exec(source);
      if (!match) return undefined;
      return { type: `${level}-${kind}`, raw: match[0], formula: match[1] ?? match[2] };
    },
    renderer(token) {
      const html = `<span class="maths ${kind}">${escape(token.formula)}</span>`;
      return level === "block" ? `<p>${html}</p>` : html;
    },
  };
}

// The first takes a formula on lines of its own, before those could pass for a list or a heading.
export function mathsExtensions(escape) {
  const alone = /^ *(?:\$\$((?:(?!\$\$)[^])+)\$\$|\\\[((?:(?!\\\])[^])+)\\\]) *(?:\n|$)/;
  return [
    extension("block", "displayed", /\n *(?:\$\$|\\\[) *\n/, alone, escape),
    extension("inline", "displayed", /\$\$|\\\[/, new RegExp(`^(?:${DISPLAYED})`), escape),
    extension("inline", "inline", /\$|\\\(/, new RegExp(`^(?:${INLINE})`), escape),
  ];
}

// KaTeX builds nodes, and without `trust` none of them is a link or an image. A formula that it
// cannot draw stays as its source.
export function drawFormula(element) {
  const formula = element.textContent;
  if (formula.length > LONGEST_FORMULA || DEFINES_A_MACRO.test(formula)) return;
  const displayMode = element.classList.contains("displayed");
  try {
    window.katex.render(formula, element, { displayMode, trust: false, strict: false, maxSize: 20 });
  } catch (error) {
    element.textContent = formula;
    element.title = error.message;
  }
}
