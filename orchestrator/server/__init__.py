"""An OpenAI-compatible HTTP API over a `Pipeline`."""
