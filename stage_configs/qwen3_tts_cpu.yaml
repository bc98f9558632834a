# Qwen3-TTS for a machine with no GPU. It trades exactness for speed: `qwen3_tts` is the exact graph.
version: 1
model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
device: cpu
stages:
  talker:
    uses: talker
    inputs: [request.text]
    quantization: int8
    predictor_quantization: int4  # it runs 15 times a frame, so it is three quarters of the weights that are read
    pad_batches: false  # padding serves CUDA graphs, and here each row costs time
  codec:
    uses: codec
    inputs: [talker.frames]
    worker: talker  # they take turns on all the cores, so neither spins while the other works
    dtype: fastest
    ramp_chunks: true  # each chunk reads all of the codec's weights, so a slow CPU gains no slack on chunks of one frame
    pad_batches: false
    params:
      chunk_frames: auto  # the first frame leaves alone, and chunks grow as the stream's slack does
outputs:
  codes: talker.frames
  audio: codec.audio
