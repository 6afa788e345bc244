// Saving corrections and taking them back, the selection that waits for a class, and their list.

import {recall, remember} from "./memory.js";
import {$, counted, figure, showCorrections} from "./panel.js";
import {Points} from "./renderer.js";
import {askJson, askPoints, drawOverlays, filters, named, panes, scene, tell} from "./scene.js";
import {goTo} from "./section.js";

const GONE = 410; // the status for a correction that the file no longer has

export const edits = {
  isBusy: false, // whether the file is being changed
  selection: null, // prisms and from_codes, which a key gives a class
  finding: null, // the promise of the selection that the last click makes
  // Each step has the keys of a correction, and whether the file has it now.
  done: [],
  undone: [],
  ...recall("steps"),
  changed: null, // is called when the file or the steps have changed
};

// Mark the points of a selection, and give their number.
export async function select(selection) {
  edits.selection = selection;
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
  return edit(async () => {
    const {keys, points} = await askJson("fix", {...correction, ...filters()});
    edits.done.push({keys, isSaved: true});
    edits.undone = [];
    saved(keys);
    select(null);
    return () => `Saved. ${counted(points, "point")} changed to ${named(correction.code)}.`;
  });
}

export const undo = () => reverse(edits.done, edits.undone);
export const redo = () => reverse(edits.undone, edits.done);

function remove({keys}) {
  return edit(async () => {
    await askJson("remove", {keys});
    edits.done.push({keys, isSaved: false});
    edits.undone = [];
    return () => "The correction is deleted. Undo brings it back.";
  });
}

// Reverse the last step of one list, and move it to the other.
function reverse(from, to) {
  if (!from.length) return;
  return edit(async () => {
    const {keys, isSaved} = from.at(-1);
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

// Run a change of the file, which gives the maker of its message. Others are ignored meanwhile,
// since a second press while the file is locked would take back one correction too many.
async function edit(change) {
  if (edits.isBusy) return;
  let message;
  edits.isBusy = true;
  $("editing").disabled = true;
  tell("Saving…");
  try {
    message = await change();
    scene.state = await askJson("state").catch(error => {
      throw new Error(`${message()} The view is out of date, since ${error.message}`);
    });
  } finally {
    remember("steps", {done: edits.done, undone: edits.undone});
    edits.isBusy = $("editing").disabled = false;
    drawOverlays();
  }
  await edits.changed();
  tell(message());
}

export function listCorrections() {
  const {fixes, fixesFile} = scene.state;
  $("editing").hidden = !fixesFile;
  $("saved").textContent = fixesFile ? `${figure(fixes.length)} in ${fixesFile}` : "Start with --fixes FILE to make them.";
  const title = fix => `${fix.from.map(named).join(", ") || "any class"} → ${named(fix.code)}`;
  showCorrections(fixes, title, fix => fix.rings.length && goTo(fix.rings), remove);
}
