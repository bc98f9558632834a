// The menu of voices, and the list of the stored ones. Both follow the server, since other clients change them too.

import { forModel, json, request } from "./api.js";
import { enableControls } from "./mode.js";
import { complain, dismiss } from "./problems.js";
import { add, byId, showSnippet } from "./view.js";

const menu = byId("voice");
let model, route;
let lookups = 0;
export let unanswered = 0; // lookups. One waits while a talker on demand loads.
let shown; // the server's names as JSON, while the menu has just those

export const voicesPath = (rest = "") => forModel(`/v1/audio/voices${rest}`, model);

export const chosenVoice = () => menu.value || null;

export function adoptVoices(served, kind) {
  const isAnother = model && model.id !== served.id;
  [model, route] = [served, kind];
  if (isAnother || !model.stores_voices) show(model.voices, []);
  showSnippet(model, route, chosenVoice());
  refreshVoices();
}

export async function refreshVoices() {
  const number = ++lookups;
  if (!model?.stores_voices) return;
  unanswered++;
  const listed = await request(voicesPath()).then(json).catch(() => null); // the status line reports an outage
  unanswered--;
  if (!listed || number !== lookups) return;
  const before = chosenVoice();
  show(listed.voices.map(({ id }) => id), listed.uploaded_voices.map(({ id }) => id));
  if (before && before !== chosenVoice()) {
    const instead = chosenVoice() ? ` The page now uses “${chosenVoice()}”.` : "";
    const error = new Error(`The server no longer has the voice “${before}”.${instead}`);
    complain(Object.assign(error, { code: "unknown_voice" }));
  }
}

export function chooseVoice(name) {
  const options = [...menu.options];
  // A voice that was replaced may have had its name in another letter case.
  const option = options.find(({ value }) => value.toLowerCase() === name.toLowerCase()) ?? add(menu, "option");
  Object.assign(option, { textContent: name, value: name, selected: true });
  shown = null;
  showSnippet(model, route, name);
  refreshVoices();
}

function show(names, stored) {
  if (shown === (shown = JSON.stringify([names, stored]))) return; // or an open menu would close
  const chosen = menu.value;
  menu.replaceChildren();
  for (const name of names) Object.assign(add(menu, "option", "", name), { value: name, selected: name === chosen });
  byId("voice-label").hidden = !names.length;
  byId("stored").replaceChildren();
  for (const name of stored) {
    const row = add(byId("stored"), "li");
    add(row, "span", "", name);
    const button = add(row, "button", "delete", "Delete");
    Object.assign(button, { type: "button", ariaLabel: `Delete ${name}`, onclick: () => remove(name) });
  }
  enableControls();
  showSnippet(model, route, chosenVoice());
}

async function remove(name) {
  if (!confirm(`Delete the voice “${name}” for everyone who uses this server?`)) return;
  dismiss();
  try {
    // The server trims the space. Without it, a browser would take the names "." and ".." for steps of the path.
    await json(await request(voicesPath(`/${encodeURIComponent(`${name} `)}`), { method: "DELETE" }));
  } catch (error) {
    if (error.status !== 404) return complain(error, { card: "cloning" });
  }
  if (chosenVoice() === name) menu.selectedOptions[0].remove();
  shown = null;
  await refreshVoices();
}

menu.onchange = () => showSnippet(model, route, chosenVoice());
