# One model's hidden states are the next one's prompt. No text passes between the two.
#   omni-orchestrate run examples/relay.yaml --text "Name a colour."
# This shows the wiring. For a sensible reply, put a trained projection in place of relay.py's rescaling.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  reader:
    uses: thinker
    memory_gib: 0.5
    hidden_layers: [1]
    params: {max_tokens: 1}  # so its hidden states are the prompt's alone
  bridge:
    uses: relay.py:rescale
    inputs: [reader.hidden]
  writer:
    uses: thinker
    memory_gib: 0.5
    inputs: {prompt_embeds: bridge.out}  # or `inputs: [reader.hidden]`, for the last layer as it is
    params: {temperature: 0, max_tokens: 16}
outputs:
  text: writer.text
  tokens: writer.tokens
