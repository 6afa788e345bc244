// Reviewing the places that the check doubts: each is accepted, given another class, or dismissed.

import {edits, save, select, took} from "./corrections.js";
import {$, counted, figure} from "./panel.js";
import {askJson, drawOverlays, named, scene, tell} from "./scene.js";
import {goTo} from "./section.js";
import {useTool} from "./tools.js";

export const review = {index: -1};

let doubts, loading;

export const currentDoubt = () => doubts?.[review.index];

// The browser keeps, under a hash of its shape, that a place is dismissed, or a key of its correction.
const nameOf = doubt => `place ${doubt.key}`;

function verdictOf(doubt) {
  const kept = localStorage.getItem(nameOf(doubt));
  if (kept === null || kept === "dismissed") return kept;
  return scene.state.fixes.some(fix => fix.keys[0] === kept) ? "corrected" : null;
}

export async function loadDoubts() {
  $("doubt").textContent = "Checking the files…";
  doubts = await (loading ??= askJson("doubts")).finally(() => [loading, $("doubt").textContent] = [null, ""]);
  showDoubt();
}

export function showDoubt() {
  const doubt = currentDoubt();
  $("verdicts").hidden = !doubt;
  if (doubts && !doubts.length) $("doubt").textContent = "The check doubts no place.";
  if (!doubt) return;
  const [{proposal}, verdict] = [doubt, verdictOf(doubt)];
  $("doubt").textContent = `${figure(review.index + 1)} of ${figure(doubts.length)}: ${doubt.note}`;
  $("proposal").textContent = verdict
    ? `This place is ${verdict}.`
    : proposal ? `Proposed: ${named(proposal.from_codes[0])} → ${named(proposal.code)}` : "Nothing is proposed.";
  $("accept").disabled = !proposal || verdict === "corrected" || !scene.state.fixesFile;
  $("dismiss").disabled = Boolean(verdict);
  $("progress").textContent = `${figure(doubts.filter(own => !verdictOf(own)).length)} left to review.`;
}

// Mark the points that the proposal would change.
export async function selectProposal() {
  const doubt = currentDoubt();
  const isOpen = doubt?.proposal && verdictOf(doubt) !== "corrected";
  const count = await select(isOpen ? {...doubt.proposal, place: doubt.key} : null);
  if (!isOpen || count === null) return;
  const accepting = scene.state.fixesFile ? "A accepts the proposal, typing a code gives them that one" : "Accepting needs --fixes FILE";
  tell(count
    ? `Marked: ${counted(count, "point")}. ${accepting}, and D dismisses the place.`
    : "The proposal would change no point that is shown. D dismisses the place.");
}

export async function stepThroughDoubts(step) {
  if (!doubts) await loadDoubts();
  if (!doubts.length) return;
  return show(review.index < 0 ? Math.max(nextOpen(), 0) : (review.index + step + doubts.length) % doubts.length);
}

// Give the selected points a class. If they are those of a proposal, go on to the next place.
export async function classSelection(code) {
  const [{finding, selection: marked}, doubt] = [edits, currentDoubt()];
  const selection = finding ? await finding : marked;
  if (!selection) return tell("Nothing is selected. Click an object first.", true);
  const isProposal = doubt && selection.place === doubt.key;
  await save({...selection, code}, keys => {
    if (isProposal) localStorage.setItem(nameOf(doubt), keys[0]);
    if (edits.selection === selection) select(null);
  });
  if (isProposal) await goOn(doubt);
}

export function accept() {
  const doubt = currentDoubt();
  if (!doubt?.proposal || verdictOf(doubt) === "corrected" || edits.isBusy) return;
  useTool("look");
  [edits.selection, edits.finding] = [{...doubt.proposal, place: doubt.key}, null];
  return classSelection(doubt.proposal.code);
}

export function dismiss() {
  const doubt = currentDoubt();
  if (!doubt || edits.isBusy) return;
  localStorage.setItem(nameOf(doubt), "dismissed");
  took({dismissal: nameOf(doubt), isSaved: true});
  tell("Dismissed.");
  return goOn(doubt);
}

function nextOpen() {
  const order = doubts.map((_, n) => (review.index + 1 + n) % doubts.length);
  return order.find(n => !verdictOf(doubts[n])) ?? -1;
}

async function goOn(from) {
  if (from !== currentDoubt()) return;
  const [index, said] = [nextOpen(), $("message").textContent];
  if (index >= 0) await show(index);
  else await Promise.all([select(null), showDoubt()]);
  tell(`${said} ${index < 0 ? "Every place is reviewed." : $("message").textContent}`);
}

async function show(index) {
  review.index = index;
  const {rings, middle, kind} = currentDoubt();
  useTool("look");
  showDoubt();
  drawOverlays();
  await Promise.all([goTo(rings, middle, ["spike", "pit", "low terrain"].includes(kind)), selectProposal()]);
}
