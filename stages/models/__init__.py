"""Networks, and the reading of their checkpoints. Internal."""
