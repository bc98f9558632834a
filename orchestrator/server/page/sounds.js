// Sound from the microphone or a file. The server tells its format from its bytes.

import { enter, leave } from "./mode.js";

const MOST_MIB = 32;
const MICROPHONE_FAULTS = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser's settings for this site.",
  NotFoundError: "No microphone was found. Connect one.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

let recorder;

// Returns a question's sound, as { name, data }.
export async function readSound(blob, name) {
  if (blob.size > MOST_MIB << 20) throw new Error(`${name} is larger than ${MOST_MIB} MiB, the limit for a sound.`);
  if (!blob.size) throw new Error(`${name} is empty.`);
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${name} cannot be read: ${reader.error.message}`);
  return { name, data: reader.result.split(",").pop() };
}

// The microphone closes when `signal` aborts, even if the browser grants it only after that.
export async function openMicrophone(signal, audio = true) {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or over HTTPS.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(MICROPHONE_FAULTS[error.name] ?? `The microphone cannot be used: ${error.message}`);
  });
  const close = () => microphone.getTracks().forEach((track) => track.stop());
  if (signal.aborted) close();
  signal.throwIfAborted();
  signal.addEventListener("abort", close);
  return microphone;
}

// Records until `finishRecording`, or for `seconds`, and passes through the two modes on the way.
// Returns { blob, isCut }, where `isCut` means that the microphone was lost. Returns null if it was cancelled.
export async function record(opening, recording, seconds) {
  const signal = enter(opening);
  if (!signal) return null;
  let timer;
  try {
    const microphone = await openMicrophone(signal);
    enter(recording);
    recorder = new MediaRecorder(microphone);
    recorder.start();
    timer = setTimeout(finishRecording, seconds * 1000);
    // A recorder also stops when its microphone does.
    const { data } = await new Promise((resolve) => (recorder.ondataavailable = resolve));
    signal.throwIfAborted();
    return { blob: data, isCut: !microphone.active };
  } catch (error) {
    if (signal.aborted) return null;
    throw error;
  } finally {
    clearTimeout(timer);
    if (!signal.aborted) leave();
  }
}

export function finishRecording() {
  recorder.stop();
}
