"""Turns written text into words and clauses that a voice can say."""
