// Stores a clip as a voice, from the microphone or a file.

import { json, request } from "./api.js";
import { record } from "./sounds.js";
import { add, byId, complain } from "./view.js";

const VOICES = "/v1/audio/voices";
const LONGEST_CLIP = 29; // seconds

let recording;

export async function showVoices(model, chosen = byId("voice").value) {
  const listed = model.stores_voices && (await request(VOICES).then(json).catch(complain));
  const names = listed ? listed.voices.map(({ id }) => id) : model.voices;
  byId("voice").replaceChildren();
  for (const name of names) add(byId("voice"), "option", "", name).selected = name === chosen;
  byId("voice-label").hidden = !names.length;
  byId("cloning").hidden = !model.stores_voices;
}

// It calls `onstored` with the name of each new voice.
export function offerCloning(onstored) {
  async function store(blob) {
    const body = new FormData(byId("cloning"));
    body.set("audio_sample", blob);
    byId("cloning").ariaBusy = true;
    complain();
    await request(VOICES, { method: "POST", body }).then(json).then(({ name }) => onstored(name), complain);
    byId("cloning").ariaBusy = false;
  }

  async function toggleRecording() {
    const running = recording;
    if (!running && !byId("cloning").reportValidity()) return;
    recording = running ? null : await record(toggleRecording, LONGEST_CLIP).catch(complain);
    byId("clip-record").textContent = recording ? "Finish" : "Record a clip";
    if (running) await store(await running.blob());
  }

  byId("cloning").onsubmit = (event) => event.preventDefault();
  byId("clip-record").onclick = toggleRecording;
  byId("clip-upload").onclick = () => byId("cloning").reportValidity() && byId("clip").click();
  byId("clip").onchange = async () => {
    if (byId("clip").files.length) await store(byId("clip").files[0]);
    byId("clip").value = "";
  };
}
