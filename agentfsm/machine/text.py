"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """Spells out control characters, so that a name can't forge a log line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
