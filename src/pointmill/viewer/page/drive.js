// The page that plays a drive: its scans in the sensor's frame, with their tracked boxes.

import {DOWN} from "./camera.js";
import {readControls, recall, remember, setControls} from "./memory.js";
import {drawNorth, drawPaths, drawScale, labelBox} from "./overlay.js";
import {Pane} from "./pane.js";
import {$, counted, figure, setOptions, showKinds, showLegend} from "./panel.js";
import {Player} from "./player.js";
import {askJson, tell} from "./scene.js";

const HINT = "Space plays and pauses, and the left and right arrows step. Drag to turn, drag with the right button to move, and scroll to zoom.";
const METRE = {symbol: "m", metres: 1};
const RANGE = [[-1000, -1000, -1000], [1000, 1000, 1000]]; // metres that a later scan may reach
const LONG_STEP = 10; // scans

const player = new Player(showScan);
const hidden = new Set(); // indices of classes
let state, view;

function showScan() {
  const {scan, sought, isPlaying} = player;
  const elapsed = scan.time - state.start;
  $("play").textContent = isPlaying ? "Pause" : "Play";
  view.element.ariaBusy = String(Boolean(sought));
  $("place").max = scan.count ? scan.count - 1 : Math.max($("place").max, scan.index + 1);
  $("place").value = player.index;
  $("count").textContent = `Scan ${figure(scan.index + 1)}${scan.count ? ` of ${figure(scan.count)}` : ""}, `
    + `${elapsed.toFixed(2)} s in. ${counted(scan.points.count, "point")}.`;
  $("scan").textContent = `${scan.name}, at ${scan.time.toFixed(3)}\u00a0s`;
  $("boxing").hidden = !scan.classes.length;
  // A list that was made anew for each scan could not be clicked.
  if ($("boxes").children.length !== scan.classes.length) showKinds(scan.classes, hidden, () => view.drawOverlay());
  const message = scan.fault || (sought?.index > scan.index + LONG_STEP ? `Reading on to scan ${figure(sought.index + 1)}…` : HINT);
  if (message !== $("message").textContent) tell(message, Boolean(scan.fault));
  if (view.points === scan.points) return;
  view.say("");
  view.replace(scan.points);
}

function drawOver(pane) {
  const least = $("score").valueAsNumber || -Infinity;
  const boxes = player.scan?.boxes.filter(box => box.score >= least && !hidden.has(box.class)) ?? [];
  const moving = $("motion").checked ? boxes : [];
  for (const {trail, colour} of moving) drawPaths(pane, [trail], {colour: `${colour}80`, width: 4, cased: false});
  for (const {lines, colour} of boxes) drawPaths(pane, lines, {colour, width: 2});
  for (const {arrow, colour} of moving) drawPaths(pane, arrow, {colour, width: 2});
  for (const box of $("labels").checked ? boxes : []) labelBox(pane, box.lines, box.label, box);
  drawScale(pane, METRE);
  drawNorth(pane, "y");
}

function describePoint(pane, x, y) {
  const index = pane.pick(x, y);
  if (index < 0) return pane.say("");
  const position = pane.points.position(index);
  pane.say(`At ${position.map(own => own.toFixed(2)).join(", ")}, which is ${Math.hypot(...position).toFixed(2)} m from the sensor`);
}

function showColours(index) {
  showLegend(state.legends[$("colour").value], $("legend"));
  return player.seek(index, player.isPlaying);
}

function resize() {
  view.pointSize = $("size").valueAsNumber;
  view.draw();
}

function actionOf({key, target, repeat, shiftKey, ctrlKey, metaKey, altKey}) {
  if (ctrlKey || metaKey || altKey || target.matches("select")) return;
  if (key === " ") return target.type !== "checkbox" && (() => repeat || player.toggle());
  if (target.matches("aside [type=range]")) return;
  const step = shiftKey ? LONG_STEP : 1;
  const index = {ArrowLeft: player.index - step, ArrowRight: player.index + step, Home: 0, End: Infinity}[key];
  if (index !== undefined) return () => seek(index);
}

const seek = index => player.seek(Math.min(index, (player.scan?.count ?? Number.MAX_SAFE_INTEGER) - 1));

function listen() {
  $("play").onclick = () => player.toggle();
  $("back").onclick = () => seek(player.index - 1);
  $("forth").onclick = () => seek(player.index + 1);
  $("place").oninput = () => seek($("place").valueAsNumber);
  $("colour").onchange = () => showColours(player.index);
  $("size").oninput = resize;
  $("score").oninput = $("labels").onchange = $("motion").onchange = () => view.drawOverlay();
  $("fit").onclick = () => {
    view.camera.fit(state.extent);
    view.moved();
  };
  $("top").onclick = () => {
    view.aim();
    Object.assign(view.camera, {pitch: DOWN, yaw: 0});
    view.moved();
  };
  window.onkeydown = event => {
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  };
  window.onpagehide = () => {
    const {width, height, ...camera} = view.camera;
    remember("tab", {controls: readControls(), hiddenClasses: [...hidden], camera, index: player.scan?.index});
  };
}

async function start() {
  state = await askJson("state");
  document.title = `${state.name} - pointmill`;
  $("name").textContent = state.name;
  $("tracks").textContent = state.tracksFile;
  setOptions($("colour"), Object.keys(state.legends).map(name => [name, name]), state.colour);
  view = new Pane($("view"), RANGE, {overlay: drawOver, click: describePoint, drag: () => "turn"});
  view.camera.fit(state.extent);
  const {controls = {}, hiddenClasses = [], camera, index = 0} = recall("tab") ?? {};
  setControls(controls);
  hiddenClasses.forEach(own => hidden.add(own));
  Object.assign(view.camera, camera).reachAcross(RANGE);
  resize();
  listen();
  await showColours(index);
}

window.onunhandledrejection = event => {
  tell(event.reason.message, true);
  event.preventDefault();
};
start();
