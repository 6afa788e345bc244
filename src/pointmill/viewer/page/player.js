// Which scan of a drive is shown: the one that was sought, or the one that the clock has reached.

import {$} from "./panel.js";
import {Points} from "./renderer.js";
import {ask} from "./scene.js";

const now = () => performance.now() / 1000;
const painted = () => new Promise(requestAnimationFrame);

export class Player {
  scan = null; // as Playback.scan gives it, with its points
  sought = null; // {index}, until that scan is shown
  isPlaying = false;

  #offset = null; // of the recording's clock from the page's
  #isRunning = false;

  // `changed` is called for each scan, and when playing or seeking starts or stops.
  constructor(changed) {
    this.changed = changed;
  }

  get index() {
    return (this.sought ?? this.scan).index;
  }

  seek(index, isPlaying = false) {
    [this.sought, this.isPlaying, this.#offset] = [{index: Math.max(index, 0)}, isPlaying, null];
    return this.#run();
  }

  toggle() {
    if (!this.isPlaying && !this.sought && this.scan.next === null) return this.seek(0, true);
    [this.isPlaying, this.#offset] = [!this.isPlaying, null];
    return this.#run();
  }

  // One scan is asked for at a time, so a slow machine drops scans and does not fall behind.
  async #run() {
    if (this.scan) this.changed();
    if (this.#isRunning) return;
    this.#isRunning = true;
    try {
      while (this.sought || this.isPlaying) {
        await this.#advance();
        await painted();
      }
    } catch (error) {
      [this.sought, this.isPlaying] = [null, false];
      if (this.scan) this.changed();
      throw error;
    } finally {
      this.#isRunning = false;
    }
  }

  async #advance() {
    const {sought} = this;
    const time = sought ? null : now() + (this.#offset ??= this.scan.time - now());
    if (!sought && time < (this.scan.next ?? -Infinity)) return;
    const scan = await load(sought ?? {time});
    if (!sought && (this.sought || !this.isPlaying)) return; // it was paused meanwhile
    const isLast = scan.next === null;
    // The server answers with an earlier scan while it reads on towards a far one.
    if (sought && sought === this.sought && (scan.index === sought.index || isLast)) this.sought = null;
    if (isLast && !this.sought) this.isPlaying = false;
    this.scan = scan;
    this.changed();
  }
}

async function load(request) {
  const reply = await ask("scan", {...request, colour: $("colour").value});
  const [bytes, split] = [await reply.arrayBuffer(), Number(reply.headers.get("point-bytes"))];
  return {...JSON.parse(new TextDecoder().decode(bytes.slice(split))), points: new Points(bytes.slice(0, split))};
}
