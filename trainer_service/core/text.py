"""Showing text that comes from outside."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a player cannot drive a terminal.

    Args:
        text: Its line breaks are kept.
    """
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
