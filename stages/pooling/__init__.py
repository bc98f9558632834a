"""The pooler's batching, and its backend for machines without vLLM."""
