"""What a write has that other steps don't: its stages, and its entry in the ledger."""
