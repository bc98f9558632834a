// Plays audio as it arrives, draws it, and records the microphone.

const RATE = 24000;
const LEAD = 0.05; // seconds between a late piece's arrival and its start
const BLOCK = 480; // samples to a peak

let context;

export class Player {
  #sources = [];
  #peaks = [];
  #end = 0; // on the context's clock
  #seconds = 0;

  // Make one in answer to a click or a key, or the browser keeps it silent.
  constructor(canvas) {
    this.canvas = canvas;
    context ??= new AudioContext({ sampleRate: RATE });
    context.resume();
  }

  get remaining() {
    return Math.max(0, this.#end - context.currentTime);
  }

  // Base64 of 16-bit little-endian samples.
  add(base64) {
    const bytes = new DataView(Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)).buffer);
    const samples = Float32Array.from({ length: bytes.byteLength / 2 }, (_, at) => bytes.getInt16(2 * at, true) / 32768);
    if (!samples.length) return;
    for (let at = 0; at < samples.length; at += BLOCK) {
      this.#peaks.push(Math.max(...samples.subarray(at, at + BLOCK).map(Math.abs)));
    }
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    const start = this.remaining ? this.#end : context.currentTime + LEAD;
    source.connect(context.destination);
    source.start(start);
    this.#sources.push(source);
    this.#end = start + buffer.duration;
    this.#seconds += buffer.duration;
  }

  stop() {
    for (const source of this.#sources.splice(0)) source.stop();
    this.#end = 0;
  }

  draw() {
    const { canvas } = this;
    const scale = devicePixelRatio;
    const width = (canvas.width = canvas.clientWidth * scale);
    const height = (canvas.height = canvas.clientHeight * scale);
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const bars = Math.min(this.#peaks.length, Math.floor(width / (5 * scale)));
    const share = this.#peaks.length / bars;
    const played = bars * (1 - this.remaining / this.#seconds);
    for (let bar = 0; bar < bars; bar++) {
      const peaks = this.#peaks.slice(Math.floor(bar * share), Math.ceil((bar + 1) * share));
      const level = Math.sqrt(peaks.reduce((sum, peak) => sum + peak) / peaks.length);
      const size = Math.max(3 * scale, level * height);
      pen.fillStyle = style.getPropertyValue(bar < played ? "--accent" : "--faint");
      pen.beginPath();
      pen.roundRect(bar * 5 * scale, (height - size) / 2, 3 * scale, size, 2 * scale);
      pen.fill();
    }
  }
}

// Starts to record, and returns a function that ends the recording and gives it as an `input_audio`.
export async function record() {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or over HTTPS.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(microphone);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  recorder.start();
  return async () => {
    recorder.stop();
    const blob = await recorded;
    for (const track of microphone.getTracks()) track.stop();
    const reader = new FileReader();
    reader.readAsDataURL(blob);
    await new Promise((resolve) => (reader.onloadend = resolve));
    return { data: reader.result.split(",").pop(), format: blob.type };
  };
}
