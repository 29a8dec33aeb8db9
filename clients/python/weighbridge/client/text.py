"""Keeps names that came from users and engines plain text."""

import hashlib
import unicodedata

# Controls, invisible formatting (which can reorder a line), lone surrogates, unassigned code points, line breaks.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"})


def plain(text: object) -> str:
    """One line that a terminal or an XML parser takes for nothing but text. Other characters become escapes."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE else char for char in line)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_bytes(size: float) -> str:
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        size /= 1024
        if round(abs(size), 1) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} PiB"


def bounded(text: str, length: int) -> str:
    """Plain text of at most this length. What is cut keeps a digest, so that texts which differed still do."""
    if len(text) <= length and len(line := plain(text)) <= length:
        return line
    end = f"...{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
    return plain(text[:length])[: length - len(end)] + end
