"""Model calls and tool calls, from their callers' side and from their own."""
