// A hands-free call over /v1/realtime. Each turn shows both sides' words, and how long the answer took.

import { openSocket } from "./api.js";
import { openMicrophone } from "./sounds.js";
import { Turn, stopTurns } from "./turns.js";
import { complain } from "./view.js";

const RATE = 24000;
const MOST_UNSENT = 4 << 20; // bytes: a minute of sound

export class Call {
  #socket;
  #microphone;
  #context;
  #sent = 0; // seconds of sound
  #silence = 0; // seconds that end a turn
  #asking; // the turn that is being spoken, or that waits for its answer
  #answering; // the last that got an answer

  // It calls `onturn` with each turn whose answer has ended, and `onend` once.
  constructor(model, voice, onturn, onend) {
    Object.assign(this, { model, voice, onturn, onend });
  }

  async start() {
    this.#context = new AudioContext({ sampleRate: RATE });
    this.#microphone = await openMicrophone({ echoCancellation: true }); // or the answer would interrupt itself
    await this.#context.audioWorklet.addModule(new URL("microphone.js", import.meta.url));
    if (this.#context.state === "closed") return this.end(); // it was hung up meanwhile
    const worklet = new AudioWorkletNode(this.#context, "microphone", { numberOfOutputs: 0 });
    worklet.port.onmessage = ({ data }) => this.#append(data);
    this.#context.createMediaStreamSource(this.#microphone).connect(worklet);
    this.#socket = openSocket("/v1/realtime");
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = ({ code }) => {
      if (code !== 1000) complain(new Error("The call was cut off. Is the server running, and does it have room?"));
      this.end();
    };
  }

  end() {
    if (this.#socket) this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket?.close(1000);
    for (const track of this.#microphone?.getTracks() ?? []) track.stop();
    if (this.#context.state === "closed") return;
    this.#context.close();
    stopTurns();
    if (this.#answering?.isOpen) this.#answering.turn.end(false);
    this.#asking?.turn.remove();
    this.onend();
  }

  #send(type, fields) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #append(samples) {
    if (this.#socket?.readyState !== WebSocket.OPEN || this.#socket.bufferedAmount > MOST_UNSENT) return;
    this.#sent += samples.length / RATE;
    this.#send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(samples.buffer))) });
  }

  #receive(event) {
    const [asking, answering] = [this.#asking, this.#answering];
    switch (event.type) {
      case "session.created":
        this.#silence = event.session.audio.input.turn_detection.silence_duration_ms / 1000;
        return this.#send("session.update", { session: { type: "realtime", audio: { output: { voice: this.voice } } } });
      case "input_audio_buffer.speech_started":
        answering?.turn.stop();
        this.#asking ??= { turn: new Turn("…", this.model.speaks), heard: [] };
        return;
      case "input_audio_buffer.speech_stopped":
        asking.endedAt = performance.now() - 1000 * (this.#sent - event.audio_end_ms / 1000 + this.#silence);
        return;
      case "conversation.item.input_audio_transcription.completed":
        asking?.heard.push(event.transcript);
        return asking?.turn.showQuestion(asking.heard.join(" ").trim() || "…");
      case "response.created":
        this.#asking = null;
        return this.#answer(asking ?? { turn: new Turn("…", this.model.speaks) }, event.response.id);
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        if (!this.model.speaks) this.#showDelay();
        return answering.turn.write(event.delta);
      case "response.output_audio.delta":
        answering.item = event.item_id;
        this.#showDelay();
        return answering.turn.signal.aborted || answering.turn.player.add(event.delta);
      case "response.done":
        answering.isOpen = false;
        complain(event.response.status_details?.error);
        answering.turn.end(event.response.status === "failed");
        return this.onturn(answering.turn);
      case "conversation.item.retrieved":
        return event.item.id === answering.item && answering.turn.cut(event.item.content[0]?.transcript);
      case "error":
        return event.error.code === "response_cancel_not_active" || complain(event.error);
      case "conversation.item.input_audio_transcription.failed":
        return complain(event.error);
    }
  }

  #answer(exchange, id) {
    this.#answering = Object.assign(exchange, { isOpen: true });
    exchange.turn.id = id;
    // By speech or by the Stop button. The server keeps only what had been played by then.
    exchange.turn.signal.onabort = () => {
      if (exchange.isOpen) this.#send("response.cancel", { response_id: id });
      if (!exchange.item) return;
      const played = Math.max(0, Math.round(1000 * exchange.turn.player.reached));
      this.#send("conversation.item.truncate", { item_id: exchange.item, content_index: 0, audio_end_ms: played });
      this.#send("conversation.item.retrieve", { item_id: exchange.item });
    };
  }

  #showDelay() {
    const { turn, endedAt } = this.#answering;
    if (endedAt) turn.note(`Answered after ${((performance.now() - endedAt) / 1000).toFixed(2)} s.`);
    this.#answering.endedAt = null;
  }
}
