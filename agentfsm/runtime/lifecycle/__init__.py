"""One attempt at a run, from its agent's start to its outcome."""
