// The page is a client like any other: it uses the public routes alone.

import { Player, record } from "./sound.js";
import { add, byId, showSnippet, showStages, showTimeline } from "./view.js";

const ROUTES = {
  chat: { path: "/v1/chat/completions", ask: chat, hint: "Ask something, and the answer streams in." },
  speech: { path: "/v1/audio/speech", ask: speak, hint: "Type something to hear it read aloud." },
  embeddings: { path: "/v1/embeddings", ask: embed, hint: "Type something to see its embedding." },
  classify: { path: "/v1/classify", ask: classify, hint: "Type something to see its labels." },
};

let key = "";
let model, route;
let history = [];
let current; // the last turn
let endRecording;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function complain(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`.${path}`, { ...options, headers }); // relative, so that it works under a proxy's prefix
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  throw Object.assign(new Error(failure.error?.message ?? response.statusText), { status: response.status });
}

async function post(turn, body) {
  const options = { method: "POST", body: JSON.stringify(body), signal: turn.controller.signal };
  const response = await call(route.path, options);
  turn.id = response.headers.get("x-request-id");
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line !== "data: [DONE]")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

const voice = () => byId("voice").value || null;

async function chat(turn, content) {
  const question = { role: "user", content };
  const speech = model.speaks && { modalities: ["text", "audio"], audio: { voice: voice(), format: "pcm16" } };
  const body = { messages: [...history, question], stream: true, extra_outputs: model.extra_outputs, ...speech };
  let heard = "";
  try {
    for await (const event of events(await post(turn, body))) {
      turn.controller.signal.throwIfAborted();
      const { delta } = event.choices[0];
      turn.answer.append(delta.content ?? delta.audio?.transcript ?? "");
      if (delta.audio?.data) turn.player.add(delta.audio.data);
      if (event.extra_outputs?.heard) turn.question.textContent = heard += event.extra_outputs.heard;
      byId("turns").scrollTop = byId("turns").scrollHeight;
    }
  } finally {
    const answer = turn.answer.textContent;
    // What was heard stands in for a recording, which would otherwise be transcribed again in every turn.
    if (answer) history.push({ role: "user", content: heard || content }, { role: "assistant", content: answer });
  }
}

async function speak(turn, input) {
  const body = { input, voice: voice(), response_format: "pcm", stream_format: "sse" };
  for await (const event of events(await post(turn, body))) {
    turn.controller.signal.throwIfAborted();
    if (event.audio) turn.player.add(event.audio);
  }
}

async function embed(turn, input) {
  const [{ embedding }] = (await (await post(turn, { input })).json()).data;
  const start = embedding.slice(0, 8).map((value) => value.toFixed(3));
  turn.answer.append(`${embedding.length} dimensions, starting ${start.join(", ")}`);
}

async function classify(turn, input) {
  const [{ scores }] = (await (await post(turn, { input })).json()).data;
  const ranked = Object.entries(scores).sort((one, other) => other[1] - one[1]);
  turn.answer.append(ranked.map(([label, score]) => `${label}: ${(100 * score).toFixed(1)}%`).join("\n"));
}

async function stop() {
  current?.controller.abort();
  current?.player?.stop();
  await current?.over;
}

async function send(content, shown) {
  await stop();
  complain();
  const question = add(add(byId("turns"), "div", "turn user"), "p", "", shown);
  const box = add(byId("turns"), "div", "turn model running");
  const turn = { question, box, answer: add(box, "p"), controller: new AbortController() };
  if (model.speaks) turn.player = new Player(add(box, "canvas"));
  box.scrollIntoView({ block: "nearest" });
  current = turn;
  turn.over = follow(turn, content);
}

// From the request's start until its last sound has been played.
async function follow(turn, content) {
  const { signal } = turn.controller;
  const drawing = setInterval(() => turn.player?.draw(), 50);
  byId("stop").disabled = false;
  try {
    await route.ask(turn, content);
  } catch (error) {
    if (!signal.aborted) {
      turn.box.classList.add("failed");
      complain(error);
    }
  }
  if (turn.id) fetchTimeline(turn);
  while (turn.player?.remaining) await sleep(20);
  clearInterval(drawing);
  turn.player?.draw();
  turn.player?.stop();
  turn.box.classList.replace("running", signal.aborted ? "stopped" : "done");
  byId("stop").disabled = true;
}

async function fetchTimeline(turn) {
  // It exists once the server has ended the request, which takes a moment after Stop.
  for (let wait = 50; wait < 10000 && turn === current; wait *= 2) {
    await sleep(wait);
    const timeline = await call(`/v1/timelines/${turn.id}`).then((response) => response.json(), () => null);
    if (timeline) return showTimeline(timeline);
  }
}

async function toggleRecording() {
  const button = byId("record");
  const end = endRecording;
  endRecording = null;
  button.disabled = true;
  try {
    await stop();
    if (end) await send([{ type: "input_audio", input_audio: await end() }], "A recording");
    else endRecording = await record();
  } catch (error) {
    complain(error);
  }
  button.disabled = false;
  button.textContent = endRecording ? "Finish" : "Record";
  button.ariaPressed = Boolean(endRecording);
}

async function start() {
  try {
    [model] = (await (await call("/v1/models")).json()).data;
  } catch (error) {
    byId("hint").textContent = "";
    byId("unlock").hidden = error.status !== 401;
    return complain(error.status === 401 && !key ? null : error);
  }
  complain();
  byId("unlock").hidden = true;
  byId("name").textContent = model.id;
  const kind = Object.keys(ROUTES).find((kind) => model.routes.includes(ROUTES[kind].path));
  route = ROUTES[kind];
  byId("hint").textContent = route?.hint ?? "This graph has no output that a route can serve.";
  if (!route) return;
  for (const name of model.voices) add(byId("voice"), "option", "", name);
  byId("voice-label").hidden = !model.voices.length;
  byId("record").hidden = !(kind === "chat" && model.takes_messages);
  byId("prompt").placeholder = kind === "chat" ? "Ask something" : "Type something";
  byId("composer").hidden = false;
  byId("prompt").focus();
  showSnippet(model, kind);
}

async function watchStages() {
  for (;;) {
    await fetch("ready").then((response) => response.json()).then(showStages, () => byId("stages").replaceChildren());
    await sleep(2000);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("prompt").value.trim();
  byId("prompt").value = "";
  if (text) send(text, text);
};
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  start();
};
byId("clear").onclick = async () => {
  await stop();
  history = [];
  byId("turns").replaceChildren();
  complain();
};
byId("stop").onclick = stop;
byId("record").onclick = toggleRecording;
addEventListener("keydown", (event) => event.key === "Escape" && stop());

watchStages();
start();
