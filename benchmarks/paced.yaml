# Stages that compute nothing, for autoscaling.py and ceiling.py.
stages:
  talker: {uses: paced.py:Talker}
  codec: {uses: paced.py:Codec, inputs: talker}
outputs:
  audio: codec
