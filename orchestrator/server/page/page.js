// Joins the page's controls to the server, whichever graph it runs at the moment.

import { hasKey, json, request, setKey } from "./api.js";
import { Call } from "./call.js";
import { offerCloning } from "./cloning.js";
import { keepFocus } from "./focus.js";
import * as history from "./history.js";
import { Mode, canCancel, enter, leave, mode } from "./mode.js";
import { probe } from "./probe.js";
import { complain, dismiss, dismissIf, dismissOutage } from "./problems.js";
import { ROUTES } from "./routes.js";
import { finishRecording, readSound, record } from "./sounds.js";
import { showTimeline } from "./timeline.js";
import { Turn, clearTurns, stopTurns } from "./turns.js";
import { byId, chooseModel, showStages, showText } from "./view.js";
import { adoptVoices, chosenVoice, refreshVoices, unanswered } from "./voices.js";

const PROBE_EVERY = 1000; // milliseconds
const VOICES_EVERY = 5; // probes
const LONGEST_RECORDING = 590; // seconds: just under the ten minutes that a stage takes

const prompt = byId("prompt");
let model, route;
let probes = 0;
let serverState;
let latest; // the last turn
let asking; // until its request has ended
let retry; // the button of the last turn, if that failed

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Asking

function send(question) {
  stopTurns();
  retry?.remove();
  dismiss();
  const turn = (latest = new Turn([question.text, question.sound?.name].filter(Boolean).join("\n"), model.speaks));
  turn.begin();
  const before = asking;
  asking = (async () => {
    await before; // so that what was said of a stopped answer is in the history
    try {
      await route.ask(turn, question, model, chosenVoice());
      turn.end(false);
    } catch (error) {
      turn.end(!turn.signal.aborted);
      if (!turn.signal.aborted) offerAgain(turn, question, error);
    }
    if (turn.id) fetchTimeline(turn);
  })();
}

function offerAgain(turn, question, error) {
  complain(error, { sound: question.sound?.name });
  if (error.code === "unknown_voice") refreshVoices();
  if (!prompt.value.trim()) prompt.value = question.text;
  retry = turn.button("retry", "Try again", () => {
    if (prompt.value === question.text) prompt.value = "";
    turn.remove();
    send(question);
  });
}

function sendTyped(sound) {
  const text = prompt.value.trim();
  prompt.value = "";
  if (text || sound) send({ text, sound });
}

async function fetchTimeline(turn) {
  // It exists once the server has ended the request, which takes a moment after Stop.
  for (let wait = 50; wait < 10000 && turn === latest; wait *= 2) {
    await sleep(wait);
    const timeline = await request(`/v1/timelines/${turn.id}`).then(json).catch(() => null);
    if (timeline && turn === latest) return showTimeline(timeline);
  }
}

// Recording and calling

const sendSound = (blob, name) => readSound(blob, name).then(sendTyped, complain);

async function recordQuestion() {
  if (mode === Mode.RECORDING_QUESTION) return finishRecording();
  stopTurns();
  const recorded = await record(Mode.OPENING_QUESTION, Mode.RECORDING_QUESTION, LONGEST_RECORDING).catch(complain);
  if (!recorded) return;
  const run = () => sendSound(recorded.blob, "A recording");
  if (!recorded.isCut) return run();
  complain(new Error("The microphone was lost, so the recording ends early."), { remedy: { label: "Send it", run } });
}

function toggleCall() {
  if (mode === Mode.CALLING) return leave();
  const signal = enter(Mode.CALLING);
  if (!signal) return;
  stopTurns();
  const call = new Call(signal, model, chosenVoice(), (turn) => fetchTimeline((latest = turn)));
  byId("reconnect").onclick = () => call.reconnect();
  call.start();
}

// Following the server

function adopt(served) {
  const another = model && (served.id !== model.id || (model.takes_sound && !served.takes_sound));
  model = served;
  const kind = Object.keys(ROUTES).find((kind) => model.routes.includes(ROUTES[kind].path));
  route = ROUTES[kind];
  if (another) {
    history.keep([]);
    leave();
    dismiss();
  }
  byId("name").textContent = model.id;
  byId("hint").textContent = route?.hint ?? "This graph serves no route. The server's log says why.";
  adoptVoices(model, kind);
  byId("record").hidden = byId("upload").hidden = !(kind === "chat" && model.takes_sound);
  byId("call").hidden = !model.takes_calls;
  prompt.placeholder = kind === "chat" ? "Ask something" : "Type something";
}

async function refresh() {
  const number = ++probes;
  const { state, stages, cause, models } = await probe();
  if (number !== probes) return; // a later one knows better, such as with a new key
  const served = models && chooseModel(models, stages.graphs);
  showStages(stages);
  if (served && JSON.stringify(served) !== JSON.stringify(model)) adopt(served);
  else if (served && number % VOICES_EVERY === 0 && !document.hidden && !unanswered) refreshVoices();
  if (state === "up" && serverState !== "up") dismissOutage();
  serverState = state;
  const own = {
    loading: "This model is loading…",
    restarting: "A stage of this model is restarting. Answers resume when it is back.",
    failed: "This model has failed. The server's log says why.",
  };
  const status = {
    up: own[stages?.graphs?.[served?.id]],
    away: "The server does not answer. This page reconnects when it is back.",
    loading: "Loading the models…",
    restarting: `Restarting the ${stages?.waiting_for?.join(" and the ")} stage. Answers resume when it is back.`,
    failed: `The server needs a restart: ${cause}.`,
    locked: hasKey() ? "The server does not accept this key." : "",
  }[state];
  showText("status", status);
  const locked = state === "locked";
  if (locked) leave();
  byId("cloning").hidden = locked || !model?.stores_voices;
  reveal(byId("unlock"), locked, byId("key"));
  reveal(byId("composer"), !locked && Boolean(route), prompt);
}

async function watch() {
  for (;;) {
    await refresh();
    await sleep(PROBE_EVERY);
  }
}

function reveal(form, shown, field) {
  if (form.hidden !== shown) return;
  form.hidden = !shown;
  if (shown) field.focus();
}

// The controls

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (mode === Mode.RECORDING_QUESTION) finishRecording();
  else sendTyped();
};
prompt.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("send").click(); // which does nothing in a mode that disables it
  }
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  try {
    setKey(byId("key").value.trim());
  } catch (error) {
    return complain(error);
  }
  dismiss();
  refresh();
};
byId("model").onchange = () => {
  stopTurns();
  refresh();
};
byId("key").oninput = () => dismissIf("invalid_api_key");
byId("voice").addEventListener("change", () => dismissIf("unknown_voice"));
byId("file").onchange = async () => {
  const [file] = byId("file").files;
  if (file) await sendSound(file, file.name);
  byId("file").value = ""; // so that the same file can be chosen again
};
byId("clear").onclick = async () => {
  clearTurns();
  dismiss();
  retry = null;
  await asking;
  history.keep([]);
};
byId("upload").onclick = () => byId("file").click();
byId("stop").onclick = stopTurns;
byId("record").onclick = recordQuestion;
byId("call").onclick = toggleCall;
byId("cancel").onclick = leave;
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  if (canCancel()) leave();
  else stopTurns();
});
offerCloning(() => mode === Mode.IDLE && send({ text: prompt.value.trim() || "Hello! This is how I sound." }));

keepFocus();
watch();
