// One pixel for each cell, which the style sheet enlarges. A level of null leaves its cell empty.
function raster(rows, columns, level) {
  const canvas = Object.assign(element("canvas"), { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  for (let row = 0, at = 0; row < rows; row++)
    for (let column = 0; column < columns; column++, at += 4) {
      const value = level(row, column);
      if (value === null) continue;
      image.data.set(colourAt(value), at);
      image.data[at + 3] = 255;
    }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// An axis has `count` cells, and for each a name, and a number for where the names do not fit.
const tokenAxis = { count: run.count, name: labelAt, number: (t) => positions[t] };
const listAxis = (names) => ({ count: names.length, name: (i) => names[i] });

function drawAxis(node, axis, pixels, across) {
  const LETTER = 7, NAME = across ? 15 : 11, NUMBER = across ? 44 : 18, cell = pixels / axis.count;
  const named = cell >= NAME, step = named ? 1 : 2 ** Math.ceil(Math.log2(NUMBER / cell));
  const fits = (i) => String(axis.name(i)).length * LETTER <= cell;
  node.classList.toggle("slanted", named && !range(axis.count).every(fits));
  node.replaceChildren(...range(Math.ceil(axis.count / step)).map((i) => i * step).map((i) =>
    styled(element("span", named ? axis.name(i) : (axis.number ?? axis.name)(i)),
      { "--at": `${100 * (i + .5) / axis.count}%` })));
}

// The row and column under the pointer.
function cellAt(node, rows, columns, { clientX, clientY }) {
  const box = node.getBoundingClientRect();
  const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  return [index((clientY - box.top) / box.height, rows), index((clientX - box.left) / box.width, columns)];
}

// `above` shares the map's columns, and `beside` its rows.
function heatmap({ title, rows, columns = tokenAxis, level, describe, pick, marks, above, beside, square }) {
  const canvas = Object.assign(raster(rows.count, columns.count, level), { role: "img", ariaLabel: title });
  const plot = element("div.plot", canvas, marks ?? element("div.cursor"));
  const side = element("div.axis.side"), foot = element("div.axis.foot");
  const cellOf = (event) => cellAt(canvas, rows.count, columns.count, event);
  explain(plot, (event) => describe(...cellOf(event)));
  plot.onclick = (event) => (pick ?? ((_, column) => focusOn(column)))(...cellOf(event));
  new ResizeObserver(([{ contentRect: { width, height } }]) => {
    if (!width) return;
    drawAxis(side, rows, height, false);
    drawAxis(foot, columns, width, true);
  }).observe(plot);
  const figure = element(square ? "figure.square" : "figure", above, side, plot, beside, foot);
  const rowHeight = Math.max(2, Math.min(22, Math.floor(400 / rows.count)));
  return styled(figure, { "--rows": rows.count, "--columns": columns.count, "--row": `${rowHeight}px` });
}
