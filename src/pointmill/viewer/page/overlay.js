// Lines and labels that are drawn over the points of a pane.

const INK = "#1e1e1e";

// Draw paths of positions. A position with no height lies at that of the camera's target.
// A white casing lets them show over any colours.
export function drawPaths(pane, paths, {colour = INK, width = 1.5, dash = [], cased = true} = {}) {
  const {context} = pane;
  const project = pane.camera.projection;
  context.beginPath();
  for (const path of paths.filter(own => own.length)) {
    const [x, y] = project(...path[0]);
    context.moveTo(x - 0.01, y); // so that a single place is a dot
    for (const position of path) context.lineTo(...project(...position).slice(0, 2));
  }
  context.setLineDash(dash);
  Object.assign(context, {lineCap: "round", lineJoin: "round"});
  if (cased) Object.assign(context, {strokeStyle: "white", lineWidth: width + 2}).stroke();
  Object.assign(context, {strokeStyle: colour, lineWidth: width}).stroke();
}

// Lay a picture, with north at its top, on a horizontal box.
export function drawPicture({context, camera}, image, [[west, south], [east, north]]) {
  const [corner, right, down] = [[west, north], [east, north], [west, south]].map(own => camera.projection(...own));
  context.save();
  context.transform(...[right, down].flatMap(end => [end[0] - corner[0], end[1] - corner[1]]), corner[0], corner[1]);
  context.drawImage(image, 0, 0, 1, 1);
  context.restore();
}

// Draw the boxes of one class. True ones are dashed.
export function drawBoxes(pane, group, leastScore) {
  group.lines.forEach((lines, n) => {
    const score = group.scores[n];
    if (score < leastScore) return;
    drawPaths(pane, lines, {colour: group.colour, width: 2, dash: group.isTrue ? [4, 5] : [], cased: false});
    labelBox(pane, lines, score === 1 ? group.name : `${group.name} ${score.toFixed(2)}`, group);
  });
}

// A true box is named below, and a found one above.
export function labelBox(pane, lines, text, {colour, isTrue = false}) {
  const project = pane.camera.projection;
  const corners = lines.flat().map(position => project(...position));
  const [xs, ys] = [0, 1].map(axis => corners.map(corner => corner[axis]));
  drawLabel(pane, text, Math.min(...xs), isTrue ? Math.max(...ys) + 13 : Math.min(...ys) - 4, colour);
}

// The greatest round length that is no more than this.
function roundStep(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * ([5, 2].find(times => times * power <= most) ?? 1);
}

export function drawScale(pane, unit) {
  const {camera} = pane;
  const length = roundStep(120 * camera.scale / unit.metres);
  const ends = [10, 10 + length * unit.metres / camera.scale];
  drawPaths(pane, [ends.map(x => camera.under(x, camera.height - 10))], {width: 2});
  drawLabel(pane, `${+length.toPrecision(1)} ${unit.symbol}`, 10, camera.height - 16);
}

// An arrow along the second axis, as it would lie on the ground.
export function drawNorth(pane, letter) {
  const {camera} = pane;
  const middle = camera.under(camera.width - 40, 44);
  const at = (x, y) => [middle[0] + x * camera.scale, middle[1] + y * camera.scale, middle[2]];
  drawPaths(pane, [[at(0, -16), at(0, 16)], [at(-6, 6), at(0, 16), at(6, 6)]], {width: 2});
  const [x, y] = camera.projection(...at(0, 28));
  drawLabel(pane, letter, x - 4, y + 4);
}

// A section's heights on its left, and the distance along it at its foot.
export function drawAxes(pane, [plan, vertical], baseHeight) {
  const {camera, camera: {width, height, scale}} = pane;
  const rule = (...ends) => drawPaths(pane, [ends.map(end => camera.under(...end))], {colour: "#0002", width: 1, cased: false});
  const ticks = (from, pixels, apart, unit) => {
    const step = roundStep(apart * scale / unit.metres);
    const first = Math.ceil(from / unit.metres / step);
    return Array.from({length: pixels * scale / unit.metres / step + 1}, (_, n) => (first + n) * step)
      .map(value => [(value * unit.metres - from) / scale, `${+value.toPrecision(9)} ${unit.symbol}`]);
  };
  for (const [up, text] of ticks(camera.under(0, height)[2] + baseHeight, height, 70, vertical)) {
    rule([0, height - up], [width, height - up]);
    if (up > 16) drawLabel(pane, text, 4, height - up - 3);
  }
  for (const [x, text] of ticks(0, width, 160, plan)) {
    rule([x, 0], [x, height]);
    drawLabel(pane, text, x + 3, height - 4);
  }
}

export function drawLabel({context}, text, x, y, colour = INK) {
  context.setLineDash([]);
  Object.assign(context, {font: "12px system-ui, sans-serif", lineWidth: 3, strokeStyle: "white", fillStyle: colour});
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}
