"""Commands that are printed for the user to copy."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:/\\=+-]+")


def command_line(words: Iterable[object]) -> str:
    """Return the line that this system's shell splits into these words again."""
    texts = list(map(str, words))
    if sys.platform == "win32":
        return " ".join(map(_quote_for_windows, texts))
    return shlex.join(texts)


def _quote_for_windows(word: str) -> str:
    """Unlike `subprocess.list2cmdline`, this also quotes what a shell acts on, such as `&`."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A backslash escapes only before a quotation mark. A doubled mark leaves cmd.exe inside quotes.
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    return f'"{escaped}"'
