"""A run's session with its store."""
