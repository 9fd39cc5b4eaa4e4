"""Shows pictures to the model: a script's own, and matplotlib's figures."""

import binascii
import functools
import io
import os
import sys
import weakref
from typing import Any, Callable

import hermes_tools

# What fits a call, in base64.
MAX_BYTES = 12 * 10**6

# The functions of pyplot that change a plot, and start none.
TOUCHES_UP = "annotate axis grid legend text title xlabel xlim xticks ylabel ylim yticks".split()


def show_image(image: Any) -> "dict[str, Any]":
    if isinstance(image, (str, os.PathLike)):
        return show_file(os.path.expanduser(os.fsdecode(image)))
    if isinstance(image, dict) and isinstance(image.get("resource", image), dict):
        block = image.get("resource", image)
        return send(block.get("data") or block.get("blob"))
    if hasattr(image, "savefig"):
        return show_image(render(image))
    if hasattr(image, "_repr_png_"):
        image = image._repr_png_() or image.convert("RGB")._repr_png_()
    elif isinstance(image, io.BytesIO):
        image = image.getvalue()
    if not isinstance(image, (bytes, bytearray, memoryview)):
        raise TypeError(f"show_image takes a path or bytes, not {type(image).__name__}")
    if len(image) > MAX_BYTES:
        raise ValueError(f"the picture is over {MAX_BYTES} bytes: save it, and give its path")
    return send(binascii.b2a_base64(image, newline=False).decode())


def send(data: object) -> "dict[str, Any]":
    reply: "dict[str, Any]" = hermes_tools._send({"tool": "!show", "args": {"data": data}})
    return reply


def show_file(path: str) -> "dict[str, Any]":
    """A file that is too large to send, or out of a strict script's reach, is left to read_file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            shown = show_image(data)
            if shown.get("error_kind") == "invalid_argument":
                raise OSError(f"cannot show {path}: {shown['error']}")
            return shown
        path = os.path.abspath(path)
    except (FileNotFoundError, PermissionError):
        pass
    result = hermes_tools._call("read_file", {"path": path, "limit": 1, "show": True})
    if result.get("is_image") and "error" not in result:
        return {"success": True}
    kind = FileNotFoundError if result.get("error_kind") == "not_found" else OSError
    raise kind(f"cannot show {path}: {result.get('error', 'it is not a picture')}")


def render(figure: Any) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    return png.getvalue()


# A hash of the picture that each figure was last shown as.
shown: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def note_as_shown(figure: Any) -> None:
    shown[figure], figure.stale = shown.get(figure, 0), False


def show_figure(figure: Any, png: bytes) -> None:
    cell = sys.modules.get("_errand_cell")
    if cell and cell.is_rich:
        cell.display({"text/plain": repr(figure), "image/png": png}, raw=True)
    else:
        show_image(png)


def replacing(owner: Any) -> "Callable[[Callable[..., Any]], None]":
    def replace(function: "Callable[..., Any]") -> None:
        name = function.__name__
        setattr(owner, name, functools.wraps(getattr(owner, name))(function))

    return replace


def adjust_figure(module: Any) -> None:
    @replacing(module.Figure)
    def show(self: Any, warn: bool = True) -> None:
        show_figure(self, render(self))
        note_as_shown(self)


def adjust_pyplot(pyplot: Any) -> None:
    """Replacing show() works whichever backend the script chooses, and leaves its children alone.

    A window would close its figure, but with no display matplotlib closes nothing, and scripts save
    after show(). So figures stay, and only the next plot starts a new one, as in a notebook.
    """
    figures = sys.modules["matplotlib._pylab_helpers"].Gcf
    finished: "weakref.WeakSet[Any]" = weakref.WeakSet()
    own = {"gca": pyplot.gca, "subplot": pyplot.subplot}

    @replacing(pyplot)
    def show(*args: Any, block: "bool | None" = None) -> None:
        if sys._getframe(1).f_code.co_name == "pause":
            return
        for manager in sorted(figures.get_all_fig_managers(), key=lambda manager: manager.num):
            figure = manager.canvas.figure
            if figure not in shown or figure.stale:
                png = render(figure)
                if shown.get(figure) != hash(png):
                    show_figure(figure, png)
                shown[figure], figure.stale = hash(png), False
            if block is not False:
                finished.add(figure)

    def leave_a_finished_figure() -> None:
        if figures.get_active() and pyplot.gcf() in finished:
            pyplot.figure()

    @replacing(pyplot)
    def gca(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code.co_name not in TOUCHES_UP:
            leave_a_finished_figure()
        return own["gca"](*args, **kwargs)

    @replacing(pyplot)
    def subplot(*args: Any, **kwargs: Any) -> Any:
        leave_a_finished_figure()
        return own["subplot"](*args, **kwargs)
