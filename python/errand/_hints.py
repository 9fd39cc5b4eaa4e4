"""Turns type hints into JSON schemas, and JSON into values of those types."""

import dataclasses
import datetime
import enum
import os
import types
import typing
from collections import abc
from pathlib import PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

Json = dict[str, Any]

SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
LISTS = (list, set, frozenset, tuple, abc.Sequence, abc.Iterable, abc.Collection, abc.Set)
MAPS = (dict, abc.Mapping)
UNIONS = (Union, types.UnionType)
DATES = (datetime.date, datetime.time)


def is_a(hint: Any, base: Any) -> bool:
    return isinstance(hint, type) and get_origin(hint) is None and issubclass(hint, base)


def allows_none(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        return allows_none(get_args(hint)[0])
    return get_origin(hint) in UNIONS and type(None) in get_args(hint)


def fields_of(hint: Any) -> tuple[dict[str, Any], list[str]] | None:
    """The hints of a dataclass or a TypedDict, and the names that it requires."""
    if dataclasses.is_dataclass(hint):
        hints, missing = typing.get_type_hints(hint, include_extras=True), dataclasses.MISSING
        fields = [field for field in dataclasses.fields(hint) if field.init]
        required = [it.name for it in fields if it.default is missing is it.default_factory]
        return {field.name: hints[field.name] for field in fields}, required
    if hasattr(hint, "__required_keys__"):
        return typing.get_type_hints(hint), sorted(hint.__required_keys__)
    return None


def schema_of(hint: Any, within: tuple[Any, ...] = ()) -> Json:
    """`within` is the classes that hold this one. A class that holds itself is any object there."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any or hint is object:
        return {}
    if origin is Annotated:
        schema = schema_of(parts[0], within)
        for extra in parts[1:]:
            if isinstance(text := getattr(extra, "description", extra), str):
                schema["description"] = text
        return schema
    if origin in UNIONS:
        options = [schema_of(part, within) for part in parts if part is not type(None)]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin is Literal or is_a(hint, enum.Enum):
        values = [to_json(it) if isinstance(it, enum.Enum) else it for it in parts or hint]
        kinds = {SCALARS.get(type(value)) for value in values}
        return {**({"type": kinds.pop()} if len(kinds) == 1 else {}), "enum": values}
    if hint in SCALARS:
        return {"type": SCALARS[hint]}
    if is_a(hint, (PurePath, *DATES)):
        return {"type": "string"}
    if origin in LISTS:
        items = [schema_of(part, within) for part in dict.fromkeys(parts) if part is not ...]
        return {"type": "array", "items": {"anyOf": items} if items[1:] else next(iter(items), {})}
    if origin in MAPS or hint in within:
        values_schema = schema_of(parts[1], within) if parts else {}
        return {
            "type": "object",
            **({"additionalProperties": values_schema} if values_schema else {}),
        }
    if hasattr(hint, "model_json_schema"):
        whole = hint.model_json_schema()
        inlined: Json = inline(whole, whole.pop("$defs", {}), ())
        return inlined
    if found := fields_of(hint):
        properties = {name: schema_of(it, (*within, hint)) for name, it in found[0].items()}
        return {"type": "object", "properties": properties, "required": found[1]}
    raise TypeError(
        f"{hint!r} has no form in JSON: use plain types, a dataclass or a Pydantic model"
    )


def inline(node: Any, definitions: Json, within: tuple[str, ...]) -> Any:
    """Some clients cannot follow `$ref`."""
    if isinstance(node, list):
        return [inline(item, definitions, within) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {key: inline(item, definitions, within) for key, item in node.items() if key != "$ref"}
    if not (name := str(node.get("$ref", "")).rpartition("/")[2]):
        return rest
    own = {"type": "object"} if name in within else definitions[name]
    return {**inline(own, definitions, (*within, name)), **rest}


def from_json(hint: Any, value: Any) -> Any:
    """Raises ValueError or TypeError if `value` does not fit."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any or hint is object:
        return value
    if origin is Annotated:
        return from_json(parts[0], value)
    if origin in UNIONS:
        faults = []
        for part in sorted(parts, key=lambda part: part is not type(value)):
            try:
                return from_json(part, value)
            except (TypeError, ValueError) as fault:
                faults.append(fault)
        raise faults[0]
    if origin is Literal:
        for choice in parts:
            if getattr(choice, "value", choice) == value:
                return choice
        raise ValueError(f"it must be one of {', '.join(map(repr, parts))}")
    if is_a(hint, (enum.Enum, PurePath)):
        return hint(value)
    if is_a(hint, DATES):
        return hint.fromisoformat(value)
    if hasattr(hint, "model_validate"):
        return hint.model_validate(value)
    if origin in LISTS and isinstance(value, list):
        is_fixed = origin is tuple and parts and parts[-1] is not ...
        if is_fixed and len(value) != len(parts):
            raise ValueError(f"it must have {len(parts)} items")
        hints = parts if is_fixed else [parts[0] if parts else Any] * len(value)
        items = list(map(from_json, hints, value))
        return origin(items) if origin in (set, frozenset, tuple) else items
    if origin in MAPS and isinstance(value, dict):
        key, each = parts or (str, Any)
        return {
            int(name) if key is int else name: from_json(each, it) for name, it in value.items()
        }
    if isinstance(value, dict) and (found := fields_of(hint)):
        if wrong := (value.keys() - found[0].keys()) | (set(found[1]) - value.keys()):
            raise ValueError(f"these keys are unknown or missing: {', '.join(sorted(wrong))}")
        return hint(**{name: from_json(found[0][name], it) for name, it in value.items()})
    if type(value) is hint or (hint is float and type(value) is int):
        # An integer that no float can hold stays as it is.
        return float(value) if hint is float and float(value) == value else value
    raise TypeError(f"it must be of the type {schema_of(hint)['type']}")


def to_json(value: Any) -> Any:
    """For `json.dumps`: one step from a value that it does not know toward those that it does."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, DATES):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, abc.Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not JSON")
