// An audio worklet. It gives the microphone's sound to the page as 16-bit samples, 20 ms at a time.

registerProcessor(
  "microphone",
  class extends AudioWorkletProcessor {
    #piece = new Int16Array(sampleRate / 50);
    #filled = 0;

    process([[samples = []]]) {
      for (const sample of samples) {
        this.#piece[this.#filled++] = 32767 * Math.max(-1, Math.min(1, sample));
        if (this.#filled < this.#piece.length) continue;
        this.port.postMessage(this.#piece);
        this.#filled = 0;
      }
      return true;
    }
  },
);
