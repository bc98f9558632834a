# Three stages from shout.py around a Piper voice.
version: 1
model: rhasspy/piper-voices/en_US-ljspeech-medium
stages:
  chant: {uses: shout.py:chant, inputs: [request.text], params: {times: 3}}
  shout: {uses: shout.py:shout, inputs: [chant.text]}
  talker: {uses: piper_talker, inputs: [chant.text]}
  codec: {uses: piper_codec, inputs: [talker.frames]}
  volume: {uses: shout.py:Volume, inputs: [codec.audio], gain: 1.5}
outputs:
  text: shout.text
  audio: volume.audio
