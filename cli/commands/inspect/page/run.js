// The run's numbers and texts. page.html joins the scripts into one module.

const run = JSON.parse(document.getElementById("data").textContent);

function bytesOf(base64) {
  const binary = atob(base64), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

function valuesOf({ type, data }) {
  const { buffer } = bytesOf(data);
  if (type === "i32") return new Int32Array(buffer);
  if (type === "f32") return new Float32Array(buffer);
  return new Float32Array(new Uint32Array(new Uint16Array(buffer)).map((bits) => bits << 16).buffer);
}

const grids = new Map(run.grids.map((stored) => [`${stored.name} ${stored.layer}`, stored]));

// Decoded when first asked for, since most attention maps never are.
function grid(name, layer = null) {
  const stored = grids.get(`${name} ${layer}`);
  if (stored && !stored.values) {
    const values = valuesOf(stored), [rows, columns] = stored.shape;
    Object.assign(stored, {
      values, rows, columns,
      at: (row, column = 0) => values[row * columns + column],
      row: (row) => [...values.subarray(row * columns, (row + 1) * columns)],
    });
  }
  return stored;
}

const layersWith = (...names) =>
  run.grids.filter(({ name }) => names.includes(name)).map(({ layer }) => layer).sort((a, b) => a - b);

const headNumber = (index) => run.heads[index] ?? index;

const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const hex = (number, digits) => number.toString(16).toUpperCase().padStart(digits, "0");
const SYMBOLS = { "\n": "↵", "\t": "⇥", "\r": "␍" };

// Stray bytes, and characters that are invisible or would reorder the page, are spelled out.
function textOf(base64) {
  const bytes = bytesOf(base64);
  let text = "";
  for (let at = 0; at < bytes.length;) {
    const size = bytes[at] < 0xc0 ? 1 : bytes[at] < 0xe0 ? 2 : bytes[at] < 0xf0 ? 3 : 4;
    try {
      text += utf8.decode(bytes.subarray(at, at + size));
      at += size;
    } catch {
      text += `\\x${hex(bytes[at++], 2)}`;
    }
  }
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu,
    (character) => SYMBOLS[character] ?? `\\u{${hex(character.codePointAt(0), 1)}}`);
}

const spellings = new Map(Object.entries(run.vocabulary).map(([id, bytes]) => [+id, textOf(bytes)]));
const spell = (id) => spellings.get(id) || `#${id}`;
const quote = (id) => `“${spell(id)}”`;
const label = (id) => spell(id).trim() || "·".repeat(spell(id).length);

// Indexed as the rows of the grids are. One more follows those that are drawn, unless the prompt ends there.
const tokens = grid("tokens").values;
const lastLayer = run.model.layers - 1;
const positions = run.positions;
const lastPosition = positions[run.count - 1];

// An image is usually folded into its last token, which then stands for all of its positions.
const firstPositionOf = (t) => t ? positions[t - 1] + 1 : run.first;
const imageAt = (t) => run.images.findIndex(([first, end]) => first <= positions[t] && positions[t] < end);

function wordAt(t) {
  const index = imageAt(t);
  if (index < 0) return spell(tokens[t]);
  return firstPositionOf(t) < positions[t] ? `▣ image ${index + 1}` : "▣";
}

const labelAt = (t) => imageAt(t) < 0 ? label(tokens[t]) : wordAt(t);

function placeOf(t) {
  const index = imageAt(t), from = firstPositionOf(t) < positions[t] ? `${firstPositionOf(t)} to ` : "";
  return `${index < 0 ? quote(tokens[t]) : `image ${index + 1}`} at ${from}${positions[t]}`;
}
