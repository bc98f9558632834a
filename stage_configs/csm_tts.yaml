# Sesame's CSM: reads text aloud, in the voice of the clips that a request gives as its `reference`.
version: 1
model: sesame/csm-1b  # it is gated: accept its terms on the hub, and run `hf auth login`
stages:
  talker:
    uses: talker
    inputs: [request.text]
    first_audio: true  # the talker decodes frame 0 itself, which saves a hop and the codec's queue
    gpus: 0.7
  codec:
    uses: codec
    inputs: [talker.frames]
    gpus: 0.3
outputs:
  codes: talker.frames
  audio: codec.audio
