# Speaks an answer, and scores its mood on a branch that the audio never waits for.
#   omni-orchestrate run examples/mood.yaml --text "How was your day?"
version: 1
model: rhasspy/piper-voices/en_US-ljspeech-medium
stages:
  thinker:
    uses: thinker
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    memory_gib: 0.5
    params: {temperature: 0, max_tokens: 64}
  talker: {uses: piper_talker, inputs: [thinker.text], threads: 1}
  codec: {uses: piper_codec, inputs: [talker.frames], threads: 1}
  pooler:
    uses: pooler
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    inputs: [thinker.text]
    threads: 1
    max_batch: 4
    batch_tokens: 512
outputs:
  text: thinker.text
  audio: codec.audio
  scores: pooler.scores
