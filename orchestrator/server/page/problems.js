// Shows one problem at a time, in the card where it arose, until the reader or the server has moved on.

import { byId, showText } from "./view.js";
import { isOutage, plainWords } from "./wording.js";

const box = byId("alert");
let shown;

// `sound` names the sound that was sent. `remedy` is a button, as { label, run }.
export function complain(error, { card = "talk", sound, remedy } = {}) {
  shown = { error, remedy };
  byId(card).querySelector(".problem-place").append(box);
  box.hidden = false;
  showText("problem", plainWords(error, sound));
  showText("remedy", remedy?.label);
  box.scrollIntoView({ block: "nearest" });
}

export function dismiss() {
  shown = null;
  box.hidden = true;
}

// Dismisses the problem only if it has this code.
export function dismissIf(code) {
  if (shown?.error.code === code) dismiss();
}

// Call it when the server works again.
export function dismissOutage() {
  if (shown && isOutage(shown.error)) dismiss();
}

byId("dismiss").onclick = dismiss;
byId("remedy").onclick = () => {
  const { remedy } = shown;
  dismiss();
  remedy.run();
};
