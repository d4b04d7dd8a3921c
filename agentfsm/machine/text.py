"""Words for people: users' text made safe to print, counts and times."""

from datetime import datetime

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def printable(text: str) -> str:
    """Spells out control characters, so that a name can't forge a log line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ago(at: float, now: float) -> str:
    seconds = max(0.0, now - at)
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f} {unit} ago"


def moment(at: float) -> str:
    """In the local time zone, which it names."""
    return f"{datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M:%S %Z}"
