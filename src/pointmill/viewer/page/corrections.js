// Saving corrections and taking them back, the selection that waits for a class, and their list.

import {recall, remember} from "./memory.js";
import {$, counted, figure, showCorrections} from "./panel.js";
import {Points} from "./renderer.js";
import {askJson, askPoints, drawOverlays, filters, named, panes, scene, tell} from "./scene.js";
import {goTo} from "./section.js";

const GONE = 410; // the status for a correction that the file no longer has

let queue = Promise.resolve(), waiting = 0;

export const edits = {
  isBusy: false, // whether the file is being changed
  selection: null, // prisms and from_codes, which a key gives a class
  finding: null, // the promise of the selection that a click is making
  // Each step has the keys of a correction or the name of a dismissal, and whether that holds now.
  done: [],
  undone: [],
  ...recall("steps"),
  changed: null, // is called when the file or the steps have changed
};

// Mark the points of a selection, and give their number.
export function select(selection) {
  [edits.selection, edits.finding] = [selection, null];
  return mark();
}

export async function mark() {
  const {selection} = edits;
  const points = selection ? await askPoints("marked", selection) : new Points();
  if (selection !== edits.selection) return null;
  panes().forEach(pane => pane.mark(points));
  return points.total;
}

export function chosenClass() {
  const to = $("to").selectedOptions[0]?.value;
  if (to === undefined) throw new Error("Choose a class under Into.");
  if (!to && !($("code").value && $("code").checkValidity())) throw new Error("Give a code from 0 to 255.");
  return Number(to || $("code").value);
}

export function chosenSources() {
  const from = $("from").selectedOptions[0]?.value;
  if (from === undefined) throw new Error("Choose a class under Change.");
  return from ? scene.state.classes.find(own => own.codes[0] === Number(from)).codes : null;
}

// `saved` is called with the keys as soon as it is on disk.
export function save(correction, saved = () => {}) {
  const request = {...correction, ...filters()};
  return edit(async () => {
    const {keys, points} = await askJson("fix", request);
    took({keys, isSaved: true});
    saved(keys);
    return () => `Saved. ${counted(points, "point")} changed to ${named(correction.code)}.`;
  });
}

export function took(step) {
  edits.done.push(step);
  edits.undone = [];
  remember("steps", {done: edits.done, undone: []});
}

export const undo = () => reverse(edits.done, edits.undone);
export const redo = () => reverse(edits.undone, edits.done);

function remove({keys}) {
  return edit(async () => {
    await askJson("remove", {keys});
    took({keys, isSaved: false});
    return () => "The correction is deleted. Undo brings it back.";
  });
}

// Reverse the last step of one list, and move it to the other. Not while another change is under way,
// since a second press while the file is locked would take back one correction too many.
function reverse(from, to) {
  if (!from.length || edits.isBusy) return;
  return edit(async () => {
    const {keys, dismissal, isSaved} = from.at(-1);
    if (dismissal) {
      localStorage[isSaved ? "removeItem" : "setItem"](dismissal, "dismissed");
      to.push({...from.pop(), isSaved: !isSaved});
      return () => isSaved ? "The place is open again." : "The place is dismissed again.";
    }
    try {
      to.push({keys: await askJson(isSaved ? "remove" : "restore", {keys}), isSaved: !isSaved});
    } catch (error) {
      if (error.status === GONE) from.pop(); // after any other failure, it is the next to be tried
      throw error;
    }
    from.pop();
    return () => isSaved ? "The correction is taken back." : "The correction is saved again.";
  });
}

// Run a change of the file, which gives the maker of its message. Changes wait for each other.
async function edit(change) {
  let message;
  waiting++;
  edits.isBusy = true;
  tell("Saving…");
  const running = queue.then(async () => {
    message = await change();
    scene.state = await askJson("state").catch(error => {
      throw new Error(`${message()} The view is out of date, since ${error.message}`);
    });
  });
  queue = running.catch(() => {});
  try {
    await running;
  } finally {
    remember("steps", {done: edits.done, undone: edits.undone});
    edits.isBusy = --waiting > 0;
    drawOverlays();
  }
  await edits.changed();
  if (!$("message").matches(".error")) tell(message());
}

export function listCorrections() {
  const {fixes, fixesFile} = scene.state;
  $("editing").hidden = !fixesFile;
  $("saved").textContent = fixesFile ? `${figure(fixes.length)} in ${fixesFile}` : "Start with --fixes FILE to make them.";
  const title = fix => `${fix.from.map(named).join(", ") || "any class"} → ${named(fix.code)}`;
  showCorrections(fixes, title, fix => fix.rings.length && goTo(fix.rings), remove);
}
