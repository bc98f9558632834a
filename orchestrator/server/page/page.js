// Joins the page's controls to the server, whichever graph it runs at the moment.

import { hasKey, json, request, setKey } from "./api.js";
import { Call } from "./call.js";
import * as history from "./history.js";
import { probe } from "./probe.js";
import { ROUTES } from "./routes.js";
import { readSound, record } from "./sounds.js";
import { showTimeline } from "./timeline.js";
import { Turn, clearTurns, stopTurns } from "./turns.js";
import { byId, complain, showSnippet, showStages } from "./view.js";
import { offerCloning, showVoices } from "./voices.js";

const PROBE_EVERY = 1000; // milliseconds

const prompt = byId("prompt");
let model, route;
let probes = 0;
let latest; // the last turn
let asking; // until its request has ended
let recording;
let call;
let retry; // the button of the last turn, if that failed

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Asking

function send(question) {
  stopTurns();
  retry?.remove();
  complain();
  const turn = (latest = new Turn([question.text, question.sound?.name].filter(Boolean).join("\n"), model.speaks));
  const before = asking;
  asking = (async () => {
    await before; // so that what was said of a stopped answer is in the history
    try {
      await route.ask(turn, question, model, byId("voice").value || null);
      turn.end(false);
    } catch (error) {
      turn.end(!turn.signal.aborted);
      if (!turn.signal.aborted) offerAgain(turn, question, error);
    }
    if (turn.id) fetchTimeline(turn);
  })();
}

function offerAgain(turn, question, error) {
  complain(error);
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

// Recording

function showRecording() {
  byId("record").textContent = recording ? "Finish" : "Record";
  byId("record").ariaPressed = Boolean(recording);
  byId("cancel").hidden = !recording;
  byId("upload").hidden = Boolean(recording) || byId("record").hidden;
}

async function toggleRecording() {
  const running = recording;
  recording = null;
  byId("record").disabled = true;
  stopTurns();
  try {
    if (running) sendTyped(await running.finish());
    else recording = await record(toggleRecording);
  } catch (error) {
    complain(error);
  }
  byId("record").disabled = false;
  showRecording();
}

function cancelRecording() {
  recording?.cancel();
  recording = null;
  showRecording();
}

// Calling

function showCall() {
  byId("call").textContent = call ? "Hang up" : "Call";
  byId("call").ariaPressed = Boolean(call);
  for (const id of ["prompt", "send", "record", "upload", "voice", "clear"]) byId(id).disabled = Boolean(call);
}

async function toggleCall() {
  if (call) return call.end();
  cancelRecording();
  stopTurns();
  complain();
  const onend = () => {
    call = null;
    showCall();
  };
  const started = (call = new Call(model, byId("voice").value || null, (turn) => fetchTimeline((latest = turn)), onend));
  showCall();
  await started.start().catch((error) => {
    complain(error);
    started.end();
  });
}

// Following the server

function adopt(served) {
  const another = model && (served.id !== model.id || served.takes_sound !== model.takes_sound);
  model = served;
  const kind = Object.keys(ROUTES).find((kind) => model.routes.includes(ROUTES[kind].path));
  route = ROUTES[kind];
  if (another) history.keep([]);
  byId("name").textContent = model.id;
  byId("hint").textContent = route?.hint ?? "This graph serves no route. The server's log says why.";
  showVoices(model);
  byId("record").hidden = !(kind === "chat" && model.takes_sound);
  byId("call").hidden = !model.takes_calls;
  if (byId("record").hidden) cancelRecording();
  showRecording();
  prompt.placeholder = kind === "chat" ? "Ask something" : "Type something";
  if (route) showSnippet(model, kind);
  else byId("snippet").textContent = "";
}

async function refresh() {
  const number = ++probes;
  const { state, stages, cause, model: served } = await probe();
  if (number !== probes) return; // a later one knows better, such as with a new key
  showStages(stages);
  if (served && JSON.stringify(served) !== JSON.stringify(model)) adopt(served);
  const status = {
    away: "The server does not answer. This page goes on by itself when it is back.",
    loading: "Loading the models…",
    failed: `The server needs a restart: ${cause}.`,
    locked: hasKey() ? "The server does not accept this key." : "",
  }[state] ?? "";
  if (byId("status").textContent !== status) byId("status").textContent = status;
  byId("status").hidden = !status;
  const locked = state === "locked";
  if (locked) cancelRecording();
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
  if (recording) toggleRecording();
  else sendTyped();
};
prompt.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  try {
    setKey(byId("key").value.trim());
  } catch (error) {
    return complain(error);
  }
  complain();
  refresh();
};
byId("file").onchange = async () => {
  const [file] = byId("file").files;
  if (file) await readSound(file, file.name).then(sendTyped, complain);
  byId("file").value = ""; // so that the same file can be chosen again
};
byId("clear").onclick = async () => {
  clearTurns();
  complain();
  retry = null;
  await asking;
  history.keep([]);
};
byId("upload").onclick = () => byId("file").click();
byId("stop").onclick = stopTurns;
byId("record").onclick = toggleRecording;
byId("call").onclick = toggleCall;
byId("cancel").onclick = cancelRecording;
addEventListener("keydown", (event) => event.key === "Escape" && (recording ? cancelRecording() : stopTurns()));
offerCloning(async (name) => {
  await showVoices(model, name);
  if (!call) send({ text: prompt.value.trim() || "Hello! This is how I sound." });
});

watch();
