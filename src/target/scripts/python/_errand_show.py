"""Shows pictures to the model: a script's own, and matplotlib's figures."""

import binascii
import functools
import io
import os
import sys
from typing import Any, Callable

import hermes_tools

# What fits a call, in base64.
MAX_BYTES = 12 * 10**6


def show_image(image: Any) -> "dict[str, Any]":
    if isinstance(image, (str, os.PathLike)):
        return show_file(os.path.expanduser(os.fsdecode(image)))
    if isinstance(image, dict) and isinstance(image.get("resource", image), dict):
        block = image.get("resource", image)
        return send(block.get("data") or block.get("blob"))
    if hasattr(image, "savefig"):
        return show_figure(image)
    if hasattr(image, "_repr_png_"):
        image = image._repr_png_()
    elif isinstance(image, io.BytesIO):
        image = image.getvalue()
    if not isinstance(image, (bytes, bytearray, memoryview)):
        raise TypeError(f"show_image takes a path or bytes, not {type(image).__name__}")
    if len(image) > MAX_BYTES:
        raise ValueError(f"the picture is over {MAX_BYTES} bytes: save it, and give its path")
    return send(binascii.b2a_base64(image, newline=False).decode())


def send(data: object) -> "dict[str, Any]":
    return hermes_tools._send({"tool": "!show", "args": {"data": data}})


def show_file(path: str) -> "dict[str, Any]":
    """A file that is too large to send, or out of a strict script's reach, is left to read_file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return show_image(data)
        path = os.path.abspath(path)
    except (FileNotFoundError, PermissionError):
        pass
    result = hermes_tools._call("read_file", {"path": path, "limit": 1, "show": True})
    if result.get("is_image") and "error" not in result:
        return {"success": True}
    kind = FileNotFoundError if result.get("error_kind") == "not_found" else OSError
    raise kind(f"cannot show {path}: {result.get('error', 'it is not a picture')}")


def show_figure(figure: Any) -> "dict[str, Any]":
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    return show_image(png)


def replacing(owner: Any) -> "Callable[[Callable[..., Any]], None]":
    def replace(function: "Callable[..., Any]") -> None:
        name = function.__name__
        setattr(owner, name, functools.wraps(getattr(owner, name))(function))

    return replace


def adjust_figure(module: Any) -> None:
    @replacing(module.Figure)
    def show(self: Any, warn: bool = True) -> None:
        show_figure(self)


def adjust_pyplot(pyplot: Any) -> None:
    """Replacing show() works whichever backend the script chooses, and leaves its children alone."""
    last_shown: "list[Any]" = []
    save_current = pyplot.savefig

    @replacing(pyplot)
    def show(*args: Any, block: "bool | None" = None) -> None:
        managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
        for manager in sorted(managers, key=lambda manager: manager.num):
            show_figure(manager.canvas.figure)
        if managers and block is not False:
            last_shown[:] = [pyplot.gcf()]
            pyplot.close("all")

    # With no display, matplotlib's own show() closes nothing, and so scripts save after it.
    @replacing(pyplot)
    def savefig(*args: Any, **kwargs: Any) -> Any:
        save = last_shown[0].savefig if last_shown and not pyplot.get_fignums() else save_current
        return save(*args, **kwargs)
