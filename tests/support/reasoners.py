"""Makes a tiny checkpoint a reasoning model, with tags that are added tokens but not special ones, as Qwen3's are."""

import json

import tokenizers

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TURNS = (
    "{% for m in messages %}{% set said = m.content if m.content is string else m.content | join(attribute='text') %}"
    "{% if m.role == 'assistant' and '</think>' in said %}{% set said = said.split('</think>')[-1].lstrip('\\n') %}"
    "{% endif %}{{ '<|im_start|>' + m.role + '\\n' + said + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
REASONING_TEMPLATE = _TURNS + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
ALWAYS_REASONING_TEMPLATE = _TURNS + "{{ '<think>\\n' }}"  # as DeepSeek-R1's ends
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% for call in m.tool_calls or [] %}"
    "{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def add_reasoning(folder, template=REASONING_TEMPLATE):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    added = settings["added_tokens_decoder"]
    for tag in TAGS:
        last = max(map(int, added))
        added[str(last + 1)] = added[str(last)] | {"content": tag, "special": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template)


def as_text(tokenizer, text):
    """Its ids from the same tokenizer without any added tokens."""
    bare = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    return tokenizers.Tokenizer.from_str(json.dumps(bare)).encode(text, add_special_tokens=False).ids
