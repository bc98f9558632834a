"""OpenAI's Realtime protocol: its events, to and from a `Conversation`."""
