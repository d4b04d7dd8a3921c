"""A support chat over several messages. One table drives it under two frameworks and a plain loop."""
