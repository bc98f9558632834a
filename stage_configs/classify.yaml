# Scores a text for each of a classifier's labels: here POSITIVE and NEGATIVE.
version: 1
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
stages:
  pooler:
    uses: pooler
    engine: auto  # vLLM if you give the stage `gpus` and vLLM is installed
outputs:
  scores: pooler.scores
