// The conversation as it is shown: each question, its answer, and what can be done with that answer.

import { Highlighter } from "./highlighter.js";
import { Player } from "./player.js";
import { add, byId } from "./view.js";

const MOST_TURNS = 200;

const list = byId("turns");
const turns = [];

// The list follows a growing answer until the reader scrolls up, and again once the reader is back at its end.
let following = true;
let lastTop = 0;

function noteScroll() {
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 2;
  following = atEnd || (following && list.scrollTop >= lastTop);
  lastTop = list.scrollTop;
}

function follow() {
  noteScroll();
  if (following) list.scrollTop = list.scrollHeight;
  lastTop = list.scrollTop;
}

list.onscroll = noteScroll;
new MutationObserver(follow).observe(list, { childList: true, subtree: true });
new ResizeObserver(follow).observe(list);

export function stopTurns() {
  for (const turn of turns) turn.stop();
}

export function clearTurns() {
  for (const turn of [...turns]) turn.remove();
}

function showBusy() {
  byId("stop").disabled = !turns.some((turn) => turn.busy);
}

function save(blob) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: "answer.wav" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

export class Turn {
  #controller = new AbortController();
  #asked = add(list, "div", "turn user");
  #question = add(this.#asked, "p");
  #box = add(list, "div", "turn model running");
  #answer = add(this.#box, "p");
  #footer = add(this.#box, "footer");
  #notes = add(this.#footer, "span");
  #play;
  #save;
  #outcome; // "done", "stopped" or "failed", once the request has ended

  constructor(question, speaks) {
    this.showQuestion(question);
    if (speaks) {
      const canvas = this.#box.insertBefore(document.createElement("canvas"), this.#footer);
      this.highlighter = new Highlighter(this.#answer);
      this.player = new Player(canvas, () => this.#update(), (seconds) => this.highlighter.show(seconds));
    }
    if (turns.push(this) > MOST_TURNS) turns[0].remove();
    list.scrollTop = list.scrollHeight;
    showBusy();
  }

  get signal() {
    return this.#controller.signal;
  }

  get busy() {
    return !this.#outcome || Boolean(this.player?.playing);
  }

  showQuestion(text) {
    this.#question.textContent = text;
  }

  write(text) {
    if (text) this.#answer.append(text);
  }

  // Strikes out all of the answer that follows what was heard of it.
  cut(heard) {
    const text = this.#answer.textContent;
    if (typeof heard !== "string" || !text.startsWith(heard)) return;
    this.#answer.replaceChildren(heard);
    add(this.#answer, "s", "", text.slice(heard.length)).title = "Not heard, so the model forgets it";
  }

  note(text) {
    this.#notes.append(`${text} `);
  }

  // Shows that the model no longer sees this turn.
  fade() {
    for (const bubble of [this.#asked, this.#box]) bubble.classList.add("forgotten");
  }

  button(className, label, onclick) {
    return Object.assign(add(this.#footer, "button", className, label), { type: "button", onclick });
  }

  stop() {
    if (!this.busy) return;
    this.#controller.abort();
    this.player?.stop();
  }

  end(failed) {
    this.#outcome = failed ? "failed" : this.signal.aborted ? "stopped" : "done";
    const { player } = this;
    if (this.#outcome !== "done") this.note(failed ? "Failed." : "Stopped.");
    else if (player?.silent) this.note("There was nothing to say aloud.");
    else if (!player && !this.#answer.textContent.trim()) this.note("The answer was empty.");
    if (player?.silent) {
      player.canvas.remove();
      player.release();
    } else if (player) {
      this.#play = this.button("play", "Play", () => {
        const { playing } = player;
        stopTurns();
        if (!playing) player.replay();
      });
      this.#save = this.button("save", "Save", () => save(player.wav()));
    }
    this.#update();
  }

  remove() {
    this.stop();
    this.player?.release();
    this.#asked.remove();
    this.#box.remove();
    if (turns.includes(this)) turns.splice(turns.indexOf(this), 1);
    showBusy();
  }

  #update() {
    if (this.#play && !this.player.kept) {
      for (const button of [this.#play, this.#save]) button.remove();
      this.#play = this.#save = null;
      this.note("Its audio is no longer kept.");
    }
    if (this.#play) this.#play.textContent = this.player.playing ? "Stop" : "Play";
    // It runs from its request's start until its last sound has been played once.
    if (!this.busy) this.#box.classList.replace("running", this.signal.aborted ? "stopped" : this.#outcome);
    showBusy();
  }
}
