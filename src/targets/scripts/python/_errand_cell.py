"""What the persistent interpreter has of a notebook: `display`, `!command`, a last expression."""

import ast
import binascii
import builtins
import linecache
import os
import re
import sys
import traceback
from typing import Any

import hermes_tools
from _errand_run import MAY_AWAIT, ONLY_AST, evaluate, report

# The methods by which a value offers other forms of itself, as IPython names them.
FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_pdf_": "application/pdf",
    "_repr_latex_": "text/latex",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
}
NOT_PYTHON = re.compile(r"(\s*)(?:([\w, ]+=)\s*)?([!%])(.*)")
# Whether values and exceptions go to the caller as they are. If not, they are printed.
is_rich = False


def offered(value: Any, method: str, **options: object) -> Any:
    """A form that fails is left out, since the value still has its text."""
    try:
        form = getattr(type(value), method)(value, **options)
    except Exception:
        return None
    return form[0] if isinstance(form, tuple) else form


def forms_of(value: Any) -> "dict[str, Any]":
    forms = {"text/plain": repr(value)}
    forms.update({kind: offered(value, method) for method, kind in FORMS.items()})
    bundle = offered(value, "_repr_mimebundle_", include=None, exclude=None)
    forms.update(bundle if isinstance(bundle, dict) else {})
    if is_a_figure(value):
        forms["image/png"] = __import__("_errand_show").render(value)
    return {kind: as_json(form) for kind, form in forms.items() if form is not None}


def is_a_figure(value: object) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, getattr(module, "Figure", ()))


def as_json(form: object) -> object:
    """A file's name may bring half a surrogate pair into a text, and JSON cannot hold that."""
    if isinstance(form, str):
        return form.encode(errors="backslashreplace").decode()
    return binascii.b2a_base64(form, newline=False).decode() if isinstance(form, bytes) else form


def send(message: "dict[str, Any]") -> None:
    refusal = hermes_tools._send({"tool": "!display", "args": message}).get("error")
    if refusal:
        raise ValueError(f"The value cannot be shown. {refusal}")


def show(value: Any, is_last_expression: bool = False) -> None:
    if is_rich:
        send({"data": forms_of(value), "is_last_expression": is_last_expression})
    elif is_a_figure(value) or hasattr(type(value), "_repr_png_") and offered(value, "_repr_png_"):
        __import__("_errand_show").show_image(value)
    else:
        print(repr(value))
    if is_a_figure(value):
        __import__("_errand_show").note_as_shown(value)


def display(*values: Any, raw: bool = False, **_: object) -> None:
    """Shows each value in the richest form that the caller takes."""
    for value in values:
        if not raw:
            show(value)
        elif is_rich:
            send({"data": {kind: as_json(form) for kind, form in value.items()}})
        else:
            print(value.get("text/plain", value))


def finish_figures() -> None:
    """Shows the figures that a script has left open, and closes them."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot and hasattr(pyplot, "get_fignums") and pyplot.get_fignums():
        pyplot.show()
        pyplot.close("all")


def expand(command: str, scope: "dict[str, Any]") -> str:
    """Puts in the values of `{expression}` and `$name`, and leaves any other to the shell."""

    def value(found: "re.Match[str]") -> str:
        try:
            return str(eval(found[1], scope) if found[1] else scope[found[2]])
        except Exception:
            return found[0]

    return re.sub(r"(?<!\$)\{([A-Za-z_][^{},]*)\}|\$(\w+)", value, command)


def run_line(mark: str, line: str, is_captured: bool) -> "list[str] | None":
    """Runs a line that starts with `!` or `%`."""
    import shlex
    import subprocess

    frame = sys._getframe(1)
    command = expand(line.strip(), {**frame.f_globals, **frame.f_locals})
    if mark == "%":
        name, _, rest = command.partition(" ")
        if name == "cd":
            os.chdir(os.path.expanduser(rest.strip() or "~"))
        elif name == "env" and "=" in rest:
            os.environ.update([rest.strip().split("=", 1)])  # type: ignore[list-item]
        elif name not in ("pip", "matplotlib"):
            raise SyntaxError(f"%{name} needs IPython. Only %pip, %cd, %env and %matplotlib work.")
        if name != "pip":
            return None
        command = f"{shlex.quote(sys.executable)} -m pip {rest}"
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    output = subprocess.PIPE if is_captured else None
    done = subprocess.run([shell, "-c", command], stdout=output)
    # It may have installed a package.
    __import__("importlib").invalidate_caches()
    return done.stdout.decode(errors="replace").splitlines() if is_captured else None


def parse(source: str, path: str) -> Any:
    """Only a line that Python refuses is read as a command, so one inside a string stays."""
    lines = source.split("\n")
    if source.lstrip().startswith("%%"):
        raise SyntaxError(f"{source.split()[0]} needs IPython. For a command, write !command.")
    while True:
        try:
            return compile("\n".join(lines), path, "exec", ONLY_AST | MAY_AWAIT, True)
        except SyntaxError as error:
            index = (error.lineno or 0) - 1
            found = NOT_PYTHON.fullmatch(lines[index]) if 0 <= index < len(lines) else None
            if not found:
                raise
        indent, names, mark, line = found.groups("")
        lines[index] = f"{indent}{names}_errand_line({mark!r}, {line!r}, {bool(names)})"


def run(source: str, path: str, scope: "dict[str, Any]", echo: bool) -> None:
    """With `echo`, it shows a last expression, unless that is None or a semicolon follows."""
    tree = parse(source, path)
    last = tree.body.pop() if echo and tree.body and type(tree.body[-1]) is ast.Expr else None
    body = compile(tree, path, "exec", MAY_AWAIT, True)
    result = last and compile(ast.Expression(last.value), path, "eval", MAY_AWAIT, True)
    evaluate(body, scope)
    value = result and evaluate(result, scope)
    after = source.encode().rstrip()[-1:]
    if last and hasattr(last, "end_col_offset"):
        after = source.encode().splitlines()[last.end_lineno - 1][last.end_col_offset :]
    if value is not None and not after.lstrip().startswith(b";"):
        vars(builtins)["_"] = value
        show(value, is_last_expression=True)
    if echo:
        finish_figures()


def send_exception(kind: "type[BaseException]", error: BaseException, entry: Any) -> None:
    linecache.checkcache()
    text = "".join(traceback.format_exception(kind, error, entry))
    value = offered(error, "__str__") or ""
    send(
        {
            "name": kind.__name__,
            "value": as_json(value[:100_000]),
            "traceback": as_json(text[-1_000_000:]),
        }
    )


def report_to_the_caller(error: BaseException) -> None:
    report(error, send_exception if is_rich else None)


def install() -> None:
    vars(builtins).update(display=display, _errand_line=run_line)
