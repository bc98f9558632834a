// Plays an answer's audio as it arrives, draws it, and keeps it to be played again or saved.

const RATE = 24000;
const LEAD = 0.05; // seconds between a late piece's arrival and its start
const BLOCK = 480; // samples to a peak
const KEPT_BYTES = 64 << 20; // of all answers together: 23 minutes

const keeping = new Set(); // the players that keep their audio, oldest first
let context;

export class Player {
  #pieces = []; // 16-bit little-endian samples
  #bytes = 0;
  #sources = new Set();
  #peaks = [];
  #end = 0; // on the context's clock
  #drawing;

  // Make one in answer to a click or a key, or the browser keeps it silent.
  // It calls `onchange` as `playing` or `kept` changes, and `ontime` with the second that it has reached.
  constructor(canvas, onchange, ontime) {
    Object.assign(this, { canvas, onchange, ontime });
    keeping.add(this);
    context ??= new AudioContext({ sampleRate: RATE });
    context.resume();
  }

  get playing() {
    return this.#sources.size > 0;
  }

  get kept() {
    return keeping.has(this);
  }

  get silent() {
    return !this.#peaks.some(Boolean);
  }

  // The second that it has played up to.
  get reached() {
    return this.#bytes / 2 / RATE - Math.max(0, this.#end - context.currentTime);
  }

  add(base64) {
    const piece = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    const samples = decode(piece);
    if (!samples.length) return;
    for (let at = 0; at < samples.length; at += BLOCK) {
      this.#peaks.push(Math.max(...samples.subarray(at, at + BLOCK).map(Math.abs)));
    }
    this.#bytes += piece.length;
    if (this.kept) this.#pieces.push(piece);
    let total = [...keeping].reduce((sum, player) => sum + player.#bytes, 0);
    for (const oldest of keeping) {
      if (total <= KEPT_BYTES) break;
      total -= oldest.#bytes;
      oldest.release();
    }
    this.#schedule(samples);
  }

  replay() {
    context.resume();
    for (const piece of this.#pieces) this.#schedule(decode(piece));
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#rest();
  }

  release() {
    keeping.delete(this);
    this.#pieces = [];
    this.onchange();
  }

  wav() {
    const text = (characters) => new TextEncoder().encode(characters);
    const number = (value, size = 4) => Uint8Array.from({ length: size }, (_, at) => value >>> (8 * at));
    // PCM, one channel, samples and bytes a second, bytes and bits a sample.
    const format = [number(1, 2), number(1, 2), number(RATE), number(2 * RATE), number(2, 2), number(16, 2)];
    const header = [text("RIFF"), number(36 + this.#bytes), text("WAVEfmt "), number(16), ...format];
    return new Blob([...header, text("data"), number(this.#bytes), ...this.#pieces], { type: "audio/wav" });
  }

  #schedule(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    const start = this.#end > context.currentTime ? this.#end : context.currentTime + LEAD;
    source.onended = () => this.#sources.delete(source) && !this.playing && this.#rest();
    source.connect(context.destination);
    source.start(start);
    this.#end = start + buffer.duration;
    if (this.#sources.add(source).size === 1) {
      this.#drawing = setInterval(() => this.#draw(), 50);
      this.onchange();
    }
  }

  #rest() {
    clearInterval(this.#drawing);
    this.#end = 0;
    this.#draw();
    this.onchange();
  }

  #draw() {
    const { canvas } = this;
    const scale = devicePixelRatio;
    const width = (canvas.width = canvas.clientWidth * scale);
    const height = (canvas.height = canvas.clientHeight * scale);
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const bars = Math.min(this.#peaks.length, Math.floor(width / (5 * scale)));
    const share = this.#peaks.length / bars;
    const { reached } = this;
    const played = (bars * reached) / (this.#bytes / 2 / RATE);
    if (this.playing) this.ontime(reached);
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

function decode(piece) {
  const bytes = new DataView(piece.buffer);
  const samples = new Float32Array(piece.length >> 1);
  for (let at = 0; at < samples.length; at++) samples[at] = bytes.getInt16(2 * at, true) / 32768;
  return samples;
}
