// A question's sound, from the microphone or a file, as { name, data }. The server tells its format from its bytes.

const MOST_MIB = 32;
const LONGEST_RECORDING = 590; // seconds: just under the ten minutes that a stage takes

export async function readSound(blob, name) {
  if (blob.size > MOST_MIB << 20) throw new Error(`${name} is larger than ${MOST_MIB} MiB, the limit for a sound.`);
  if (!blob.size) throw new Error(`${name} is empty.`);
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${name} cannot be read: ${reader.error.message}`);
  return { name, data: reader.result.split(",").pop() };
}

export async function openMicrophone(audio = true) {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or over HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  });
}

// Starts to record. It calls `onfull` when the recording is as long as it may be.
export async function record(onfull, seconds = LONGEST_RECORDING) {
  const microphone = await openMicrophone();
  const recorder = new MediaRecorder(microphone);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  recorder.start();
  const timer = setTimeout(onfull, seconds * 1000);

  function cancel() {
    clearTimeout(timer);
    recorder.stop();
    for (const track of microphone.getTracks()) track.stop();
  }

  function blob() {
    cancel();
    return recorded;
  }

  return { cancel, blob, finish: async () => readSound(await blob(), "A recording") };
}
