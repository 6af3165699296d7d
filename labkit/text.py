"""Turning the bytes of a user's file into text."""

import codecs
import json


def decode(content: bytes) -> str:
    """The text of a whole file: as its byte order mark says, or else UTF-8, or else Western Windows text.

    The encodings are tried in order, and not guessed from statistics, which garble short files.

    >>> decode("né".encode("utf-16")), decode("né".encode("utf-8")), decode("né".encode("cp1252"))
    ('né', 'né', 'né')
    """
    if not content:
        return ""  # of which the library would warn
    from bs4 import UnicodeDammit  # slow to import, and most runs read no text

    found = UnicodeDammit(content, user_encodings=["utf-8", "latin-1"])  # latin-1 fits any bytes
    if found.original_encoding == "latin-1":
        # Excel writes cp1252, which lacks five bytes. One of those must not change how the rest is read.
        return content.decode("cp1252", errors="replace")
    return found.unicode_markup or ""


def stream_decoder(start: bytes) -> codecs.IncrementalDecoder:
    """A decoder for a trace or a log that begins with `start`, and is too large to decode at once.

    Both begin in ASCII, so JSON's rule tells UTF-8, UTF-16 and UTF-32 apart. A damaged byte spoils only its
    own character.
    """
    return codecs.getincrementaldecoder(json.detect_encoding(start))(errors="replace")
