"""Python functions as tools."""

import contextlib
import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

from ._hints import allows_none, from_json, schema_of, to_json
from ._types import ToolError

P = ParamSpec("P")
R = TypeVar("R")

# What starts the help of the arguments, in Google's style, NumPy's and Sphinx's.
SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters):|Parameters\n-+)\n((?:.+\n?)*)", re.M)
FIELD = re.compile(r"^:param (?:\S+ )?(\w+):(.*(?:\n +.*)*)\n?", re.M)
ENTRY = re.compile(r"^( *)(\w+)(?: : .*|(?: \(.*\))?:(.*))((?:\n\1 +.*)*)", re.M)


class Tool(Generic[P, R]):
    """A function that a model and its scripts can call. It runs in this process.

    `@errand.tool` makes one. It can still be called as the function that it was.

    Args:
        function: Plain or async. It returns what JSON can hold, a dataclass or a Pydantic model.
            An `Image` anywhere in that is shown to the model.
        name: In place of the function's.
        description: In place of its docstring.
        schema: A JSON schema of an object, in place of the one that its type hints give. The
            function then gets each property that was given as a keyword argument, as JSON has it.
        read_only: Whether it changes nothing.
        replace: Whether it takes the place of the built-in tool of its name.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        read_only: bool = False,
        replace: bool = False,
    ) -> None:
        text, helps = split_docstring(inspect.getdoc(function) or "")
        self.__wrapped__ = function
        self.__doc__ = function.__doc__
        self.name = name or function.__name__
        self.description = text if description is None else description
        self._flags = {"read_only": read_only, "replace": replace}
        self._hints: dict[str, Any] = {}
        self._none_by_default: dict[str, None] = {}
        self.schema = self._read_signature(helps) if schema is None else dict(schema)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, owner: object, _: object = None) -> "Tool[..., R]":
        """On an instance, a method that is a tool is bound to it."""
        if owner is None or not inspect.isfunction(self.__wrapped__):
            return self
        method = self.__wrapped__.__get__(owner)
        return Tool(method, name=self.name, description=self.description, **self._flags)  # type: ignore[arg-type]

    def _read_signature(self, helps: dict[str, str]) -> dict[str, Any]:
        function = self.__wrapped__
        hints = typing.get_type_hints(getattr(function, "func", function), include_extras=True)
        properties, required = {}, []
        for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            if (place, name) == (0, "self"):
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the tool {self.name} cannot take {parameter}: name each argument")
            hint = self._hints[name] = hints.get(name, Any)
            try:
                properties[name] = schema = schema_of(hint)
            except TypeError as why:
                raise TypeError(f"the argument {name} of the tool {self.name}: {why}") from None
            if name in helps:
                schema.setdefault("description", helps[name])
            if parameter.default is not parameter.empty:
                with contextlib.suppress(TypeError, ValueError):
                    default = json.dumps(parameter.default, default=to_json, allow_nan=False)
                    schema["default"] = json.loads(default)
            elif allows_none(hint):
                self._none_by_default[name] = None
            else:
                required.append(name)
        return {"type": "object", "properties": properties, "required": required}

    def _definition(self) -> dict[str, Any]:
        about = {"name": self.name, "description": self.description, "schema": self.schema}
        return {**about, **self._flags}

    def _run(self, arguments: Mapping[str, Any]) -> Any:
        values: dict[str, Any] = dict(self._none_by_default)
        for name, value in arguments.items():
            try:
                values[name] = from_json(self._hints.get(name, Any), value)
            except (TypeError, ValueError) as why:
                raise ToolError(f"`{name}` is wrong: {why}.", "invalid_argument") from None
        function: Callable[..., Any] = self.__wrapped__
        return function(**values)


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and the help of each argument."""
    helps = dict(FIELD.findall(text))
    for section in SECTION.findall(text):
        helps.update((name, first + rest) for _, name, first, rest in ENTRY.findall(section))
    description = re.sub(r"\n{3,}", "\n\n", FIELD.sub("", SECTION.sub("", text))).strip()
    return description, {name: " ".join(help.split()) for name, help in helps.items()}


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, read_only: bool = False
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a function a `Tool`, with a schema from its type hints and its docstring.

    Write `@errand.tool`, or with options `@errand.tool(read_only=True)`.
    """
    if function is None:
        return lambda function: Tool(function, **options)
    return Tool(function, **options)
