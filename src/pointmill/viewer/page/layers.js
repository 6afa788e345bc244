// The layers of a delivery, which are drawn over a view from above.

import {drawPaths, drawPicture} from "./overlay.js";
import {$, showLayers, showLegend} from "./panel.js";
import {ask, askJson, scene, tell} from "./scene.js";
import {lookDown} from "./tools.js";

const MOST_PIXELS = 1200;

export const shownLayers = new Set(); // names of vector layers

let lines = [], picture = null, loads = 0;

export function listLayers() {
  const changed = () => {
    if (!scene.view.camera.isAbove) lookDown();
    return loadLayers();
  };
  showLayers(scene.state, shownLayers, changed);
  $("raster").onchange = changed;
}

// Load what the view shows of them.
export async function loadLayers() {
  const [{view, view: {camera}}, own, raster] = [scene, ++loads, $("raster").value];
  if (!camera.isAbove) return;
  const corners = [0, camera.width].flatMap(x => [0, camera.height].map(y => camera.under(x, y)));
  const box = [Math.min, Math.max].map(end => [0, 1].map(axis => end(...corners.map(corner => corner[axis]))));
  const sides = box[1].map((end, axis) => end - box[0][axis]);
  const size = sides.map(side => Math.ceil(side / Math.max(camera.scale, Math.max(...sides) / MOST_PIXELS)));
  const [drawn, ...found] = await Promise.all([
    raster && loadPicture({name: raster, box, size}),
    ...[...shownLayers].map(async name => ({name, ...await askJson("lines", {name, box, size})})),
  ]);
  if (own !== loads) return;
  [lines, picture] = [found, drawn];
  showLegend(picture?.legend ?? {}, $("rasterLegend"));
  const partial = lines.find(layer => !layer.isWhole);
  if (partial) tell(`Only a part of ${partial.name} is drawn. Zoom in to see all of it.`);
  view.drawOverlay();
}

async function loadPicture(window) {
  const reply = await ask("picture", window);
  const pixels = new ImageData(new Uint8ClampedArray(await reply.arrayBuffer()), ...window.size);
  return {box: window.box, image: await createImageBitmap(pixels), legend: JSON.parse(reply.headers.get("legend"))};
}

export function drawLayers(pane) {
  if (picture) drawPicture(pane, picture.image, picture.box);
  for (const {name, paths} of lines) {
    const colour = scene.state.vectors[name];
    drawPaths(pane, paths.filter(path => path.length > 1), {colour, width: 1.8});
    drawPaths(pane, paths.filter(path => path.length === 1), {colour, width: 5});
  }
}
