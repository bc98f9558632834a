# Reads text aloud, with no GPU: a Piper voice.
version: 1
model: rhasspy/piper-voices/en_US-ljspeech-medium
stages:
  talker:
    uses: piper_talker
    inputs: [request.text]
    params:
      first_words: 0  # whole sentences sound best; 5 starts sooner when the text is fed in slowly
  codec:
    uses: piper_codec
    inputs: [talker.frames]
outputs:
  audio: codec.audio
  words: codec.words?  # made only for a request that names it; the ? allows a codec that has none
