# Turns a text into one vector. Any sentence-transformers model will do.
version: 1
model: sentence-transformers/all-MiniLM-L6-v2
stages:
  pooler:
    uses: pooler
    engine: auto  # vLLM if you give the stage `gpus` and vLLM is installed; otherwise it needs the `embed` extra
outputs:
  embedding: pooler.embedding
