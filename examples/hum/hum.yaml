# Hums in place of speech, since the family has no trained weights. Install the package beside it first.
version: 1
model: model
stages:
  talker:
    uses: talker
    inputs: [request.text]
    weights: random
    first_audio: true
    cache_tokens: 4096
    params: {max_frames: 250}  # random weights may never stop
  codec: {uses: codec, inputs: [talker.frames], weights: random}
outputs:
  codes: talker.frames
  audio: codec.audio
