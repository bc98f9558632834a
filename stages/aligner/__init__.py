"""The `aligner` stage: it finds when each word of a text is said, in any English voice's audio."""
