"""Mimi, Kyutai's codec. CSM speaks through it, and Qwen3-TTS encodes clips with its encoder."""
