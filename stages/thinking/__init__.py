"""The thinker: reading a prompt, running a language model, and writing the reply. Internal."""
