"""Where runs and effects are kept: one small protocol, and the operations that are written once on top of it."""
