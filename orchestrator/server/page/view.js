// Builds the page's elements. Text only ever goes in through textContent, so none can become markup.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${Number(seconds.toFixed(1))} s`);

export function showStages({ replicas, waiting_for }) {
  const list = byId("stages");
  list.replaceChildren();
  for (const stage of new Set([...replicas.map((replica) => replica.stage), ...waiting_for])) {
    const states = replicas.filter((replica) => replica.stage === stage).map((replica) => replica.state);
    const state = ["ready", "starting", "dead"].find((state) => states.includes(state)) ?? "starting";
    add(list, "li", state, states.length > 1 ? `${stage} ×${states.length}` : stage).title = state;
  }
}

export function showTimeline({ timings, spans, audio_seconds, finish_reason }) {
  const { total, first_audio } = timings;
  const first = first_audio ?? Math.min(...Object.values(timings));
  byId("first-label").textContent = first_audio ? "First audio" : "First output";
  byId("first").textContent = duration(first);
  byId("total").textContent = duration(total);
  byId("speech").textContent = audio_seconds ? duration(audio_seconds) : "–";
  byId("factor").textContent = audio_seconds ? (total / audio_seconds).toFixed(2) : "–";
  byId("ending").textContent = { abort: "stopped", error: "failed", length: "cut at its limit" }[finish_reason] ?? "";

  const chart = byId("timeline");
  const at = (seconds) => `${100 * Math.min(1, Math.max(0, seconds / total))}%`;
  const lane = (name, className) => {
    const row = add(chart, "div", className);
    add(row, "span", "", name);
    return add(row, "div", "track");
  };
  chart.replaceChildren();
  for (const stage of new Set(spans.map((span) => span.stage))) {
    const track = lane(stage, "lane");
    for (const { name, start, end, replica } of spans.filter((span) => span.stage === stage)) {
      const bar = add(track, "div", name);
      Object.assign(bar.style, { left: at(start), width: at(Math.min(end, total) - start) });
      bar.title = `replica ${replica}, ${name}: ${duration(start)} to ${duration(end)}`;
    }
    if (first_audio) add(track, "div", "mark").style.left = at(first_audio);
  }
  const axis = lane("", "lane axis");
  const power = 10 ** Math.floor(Math.log10(total / 5));
  const step = [1, 2, 5, 10].map((times) => times * power).find((step) => total / step <= 5);
  for (let tick = 0; tick * step < total * 0.97; tick++) {
    add(axis, "span", "tick", tick ? duration(tick * step) : "0").style.left = at(tick * step);
  }
}

export function showSnippet(model, route) {
  const name = `model=${JSON.stringify(model.id)}`;
  const voice = JSON.stringify(model.voices[0] ?? "alloy");
  const speaks = model.speaks ? ['modalities=["text", "audio"]', `audio={"voice": ${voice}, "format": "wav"}`] : [];
  const [call, ...lines] = {
    chat: ["chat.completions.create", name, 'messages=[{"role": "user", "content": "Hi"}]', ...speaks],
    speech: ["audio.speech.create", name, `voice=${voice}`, 'input="Hello."'],
    embeddings: ["embeddings.create", name, 'input="Hello."'],
    classify: ["post", '"/classify"', 'body={"input": "Hello."}', "cast_to=object"],
  }[route];
  const base = JSON.stringify(new URL("v1", location.href).href);
  const client = `client = OpenAI(base_url=${base})`;
  byId("snippet").textContent = [client, `client.${call}(`, ...lines.map((line) => `    ${line},`), ")"].join("\n");
}
