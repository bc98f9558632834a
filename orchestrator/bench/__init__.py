"""`omni-orchestrate bench`: a load of listeners, and what they heard."""
