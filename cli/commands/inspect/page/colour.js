// Ramps, whose stops come from the style sheet. A level is green from 0 to 1, and amber from 0 to -1.

const ramps = {};

function readRamps() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["green", "amber", "stone"])
    ramps[name] = style.getPropertyValue(`--${name}`).match(/\w{6}/g)
      .map((stop) => stop.match(/../g).map((channel) => parseInt(channel, 16)));
}

const NOT_A_NUMBER = [214, 51, 132];

function colourAt(level, ramp = level < 0 ? "amber" : "green") {
  if (Number.isNaN(level)) return NOT_A_NUMBER;
  const stops = ramps[ramp];
  const along = Math.min(1, Math.abs(level)) * (stops.length - 1);
  const low = Math.min(Math.floor(along), stops.length - 2);
  return stops[low].map((from, i) => Math.round(from + (along - low) * (stops[low + 1][i] - from)));
}

function paint(node, level, ramp) {
  const [red, green, blue] = colourAt(level, ramp);
  node.style.background = `rgb(${red} ${green} ${blue})`;
  node.style.color = .3 * red + .59 * green + .11 * blue > 135 ? "#101816" : "#f6faf7";
}

function legend(lowText, highText, low = 0, high = 1) {
  const stops = range(9).map((i) => `rgb(${colourAt(low + (high - low) * i / 8)})`);
  const bar = styled(element("i"), { background: `linear-gradient(90deg, ${stops})` });
  return element("div.legend", lowText, bar, highText);
}
