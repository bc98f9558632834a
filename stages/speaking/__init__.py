"""The talker and the codec of Qwen3-Omni and Qwen3-TTS. Internal."""
