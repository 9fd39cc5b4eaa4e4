"""JSON through CPython's `_json` alone, since importing `json` doubles Python's startup time."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Dialect:
    """The attributes that `_json.make_scanner` reads from a decoder."""

    strict = False
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = parse_constant = float


def refuse(value: object) -> None:
    raise TypeError(f"{type(value).__name__} has no JSON form")


try:
    fast: "Any" = __import__("_json")
    scan = fast.make_scanner(Dialect)
    pieces = fast.make_encoder(
        None, refuse, fast.encode_basestring, None, ":", ",", False, False, False
    )
except (ImportError, AttributeError, TypeError):
    import json

    scan = json.JSONDecoder(strict=False).raw_decode
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode


def decode(data: bytes) -> "Any":
    return scan(os.fsdecode(data), 0)[0]


def encode(value: object) -> bytes:
    text = "".join(pieces(value, 0))
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode("utf-8", "surrogateescape")
