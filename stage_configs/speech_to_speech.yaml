# Speaks the answer to a recorded question, with no GPU: Whisper, then the stages of voice_chat.
version: 1
model: rhasspy/piper-voices/en_US-ljspeech-medium  # for the talker and the codec
stages:
  listener:  # a request with no sound skips it
    uses: listener
    model: openai/whisper-base
  thinker:
    uses: thinker
    inputs: [listener.transcripts]
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    memory_gib: 1  # for its cache and one step; enough for about 8,000 positions
    params:
      temperature: 0
      max_tokens: 256  # about 90 seconds of speech
  talker:
    uses: piper_talker
    inputs: [thinker.text]
    threads: 1  # the thinker is the bottleneck, so it gets the other cores
  codec:
    uses: piper_codec
    inputs: [talker.frames]
    threads: 1
outputs:
  heard: listener.text
  text: thinker.text
  audio: codec.audio
  words: codec.words?  # made only for a request that names it; the ? allows a codec that has none
