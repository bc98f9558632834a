"""A live conversation: turns, interruption and history. It knows no HTTP."""
