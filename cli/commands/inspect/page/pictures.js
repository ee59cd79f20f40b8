// The prompt's images, and what the token in focus takes from each part of them.

function pictureCanvas({ width, height, pixels }) {
  const canvas = Object.assign(element("canvas"), { width, height });
  const rgb = bytesOf(pixels), image = new ImageData(width, height);
  image.data.fill(255);
  rgb.forEach((value, i) => { image.data[i + Math.floor(i / 3)] = value; });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const OVERLAY_LEVEL = .62; // Where both ramps are vivid, in either theme.

// The picture shows through where the level is low.
function overlay(rows, columns, level) {
  const canvas = Object.assign(element("canvas.overlay"), { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  for (let cell = 0; cell < rows * columns; cell++) {
    const value = level(cell), opacity = Number.isNaN(value) ? 1 : .9 * Math.abs(value);
    image.data.set([...colourAt(OVERLAY_LEVEL * Math.sign(value)), 255 * opacity], 4 * cell);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// A row of the grid has the tokens of every picture in turn. Rows begin with the first that can see one.
function weightsOn(picture, map, query) {
  const size = ({ rows, columns }) => rows * columns;
  const before = run.pictures.slice(0, run.pictures.indexOf(picture));
  const row = query - run.firstPictureRow, start = row * sum(run.pictures.map(size)) + sum(before.map(size));
  return range(size(picture)).map((key) => row < 0 ? 0 : grid("image_attention", map.layer).at(map.index, start + key));
}

// The card's `show` draws a head's map over the picture.
function pictureCard(picture) {
  const { index, position, rows, columns, width, height } = picture;
  const name = `Image ${index + 1}`, base = Object.assign(pictureCanvas(picture), { role: "img", ariaLabel: name });
  const frame = styled(element("div.picture", base), { "--shape": width / height });
  const bar = element("div.bar"), share = element("p.aside"), node = element("div.card", bar, frame, share);
  node.show = (map) => {
    const weights = weightsOn(picture, map, focus.token), most = largest(weights);
    const format = map.softmax ? percent : number, signed = !map.softmax;
    bar.replaceChildren(element("h3", `What ${placeOf(focus.token)} reads in ${name.toLowerCase()}`),
      legend(signed ? `−${format(most)}` : "0%", format(most), signed ? -OVERLAY_LEVEL : 0, OVERLAY_LEVEL));
    frame.replaceChildren(base, overlay(rows, columns, (cell) => weights[cell] / (most || 1)));
    share.textContent = positions[focus.token] < position ? "This token comes before the image."
      : `Its ${plural(weights.length, "token")} get ${map.softmax ? "" : "weights of "}${format(sum(weights))} in all.`;
    explain(frame, (event) => {
      const [row, column] = cellAt(frame, rows, columns, event), cell = row * columns + column;
      return [placeOf(focus.token), ["reads", `row ${row}, column ${column}, at ${position + cell}`],
        ["weight", (map.softmax ? (weight) => `${number(100 * weight)}%` : number)(weights[cell])]];
    });
  };
  return node;
}
