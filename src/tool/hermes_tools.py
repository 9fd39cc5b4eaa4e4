"""The agent's tools. Each returns a dict; a failure is a dict with an "error" key, not an
exception. Calls from threads and forked processes run in parallel."""

# Importing json and socket would double Python's start, and typing costs as much again.
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, TypeVar

    T = TypeVar("T")

__all__ = ["json_parse", "retry", "shell_quote", "show_image"]

# The host adds a stub for each tool after this text. One may be named `open`.
_fd = os.open(os.path.dirname(__file__) + "/_errand_token", os.O_RDONLY)
_token = os.read(_fd, 64).decode()
os.close(_fd)
_mailbox: "Any" = None


def json_parse(text: "str | bytes") -> "Any":
    """Parses JSON, allowing the control characters that command output often holds."""
    import json

    return json.loads(text, strict=False)


def shell_quote(s: str) -> str:
    """Quotes a string as one word for a POSIX shell."""
    import shlex

    return shlex.quote(s)


def retry(fn: "Callable[[], T]", max_attempts: int = 3, delay: float = 2) -> "T":
    """Calls fn until it raises no exception, doubling the delay. The last one is raised."""
    import time

    for attempt in range(max_attempts - 1):
        try:
            return fn()
        except Exception:
            time.sleep(delay * 2**attempt)
    return fn()


def show_image(path_or_bytes: "Any") -> "dict[str, Any]":
    """Shows a PNG, JPEG, GIF or WebP to the model, with the script's result. It also takes a
    matplotlib figure, a PIL image, or one of the attachments of an MCP tool's result."""
    shown: "dict[str, Any]" = __import__("_errand_show").show_image(path_or_bytes)
    return shown


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (set, frozenset)):
        return list(value)
    raise TypeError(f"a tool's argument must be JSON, and {type(value).__name__} is not")


class _Decoding:
    strict = True
    object_hook = object_pairs_hook = None
    parse_int, parse_float, parse_constant = int, float, float


def _is_rerun() -> bool:
    """Whether this is a multiprocessing worker that is running the script's top level again."""
    import sys

    main = sys.modules.get("__mp_main__")
    return main is not None and main.__name__ != "__main__" and main is not sys.modules["__main__"]


def _exchange(request: bytes) -> bytes:
    global _mailbox
    run_dir = os.path.dirname(__file__)
    if _mailbox is None:
        _mailbox = __import__("_errand_mailbox").Mailbox(run_dir)
    try:
        reply: bytes = _mailbox.call(request)
    except FileNotFoundError:
        raise ConnectionError(
            f"The script's temp dir, {run_dir}, was removed, so it can call no more tools. "
            "This call may have taken effect. Do the rest in another script."
        ) from None
    return reply


def _send(message: "dict[str, Any]") -> "dict[str, Any]":
    message.update(id=os.urandom(8).hex(), token=_token)
    try:
        fast = __import__("_json")
        text = fast.encode_basestring_ascii
        encode = fast.make_encoder({}, _plain, text, None, ":", ",", False, False, False)
        scan = fast.make_scanner(_Decoding)
    except (ImportError, AttributeError, TypeError):
        import json

        scan = json.JSONDecoder().raw_decode
        request = json.dumps(message, default=_plain, allow_nan=False)
    else:
        request = "".join(encode(message, 0))
    if len(request) > 16 << 20:
        # The host refuses it, and so can say that in the script's result.
        return _send({"too_large": True})
    reply = _exchange(request.encode())
    answer = scan(reply.decode(), 0)[0] if reply else {}
    if answer.get("id") not in (message["id"], "") or "result" not in answer:
        why = "The call's answer did not arrive, as happens when the temp dir has no space left."
        why += " The call may have taken effect."
        # The host does not know of this, and the script may not look.
        os.write(2, f"hermes_tools: {why}\n".encode())
        return {"error": why, "error_kind": "failed"}
    result: "dict[str, Any]" = answer["result"]
    return result


class _Default(int):
    """A default that is not sent, so that the tool can tell that the script gave no value."""


def _call(tool: str, arguments: "dict[str, Any]") -> "dict[str, Any]":
    given = {name: value for name, value in arguments.items() if type(value) is not _Default}
    return _send({"tool": tool, "args": given, "rerun": _is_rerun()})
