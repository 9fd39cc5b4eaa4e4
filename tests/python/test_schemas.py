"""Schemas from type hints and docstrings, and configs."""

import dataclasses
import datetime
import enum
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest

import errand


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float
    tags: set[str] = dataclasses.field(default_factory=set)


class Span(TypedDict):
    start: int


class Tree(pydantic.BaseModel):
    title: str
    children: list["Tree"] = []


def test_arguments_arrive_as_their_types():
    got = {}

    def take(
        colour: Colour,
        points: list[Point],
        span: Span,
        tree: Tree,
        day: datetime.date,
        maybe: int | None,
        path: Annotated[Path, "Where."] = Path("a"),
        mode: Literal["r", "w"] = "r",
        counts: dict[str, int] | None = None,
    ):
        got.update(locals())
        return [colour, points[0], tree, day]

    arguments = {
        "colour": "red",
        "points": [{"x": 1, "tags": ["a"]}],
        "span": {"start": 2},
        "tree": {"title": "a", "children": [{"title": "b"}]},
        "day": "2020-01-02",
    }
    with errand.Session(tools=[take]) as session:
        schema = session.tools("anthropic")[-1]["input_schema"]
        assert schema["required"] == list(arguments)
        assert schema["properties"]["path"] == {
            "type": "string",
            "description": "Where.",
            "default": "a",
        }
        assert schema["properties"]["mode"] == {
            "type": "string",
            "enum": ["r", "w"],
            "default": "r",
        }
        assert "title" in schema["properties"]["tree"]["properties"] and "$ref" not in str(schema)

        result = session.call("take", arguments)["result"]
        assert (result[:2], result[3]) == (["red", {"x": 1.0, "tags": ["a"]}], "2020-01-02")
        assert got["points"] == [Point(1.0, {"a"})] and got["tree"].children == [Tree(title="b")]
        assert (got["colour"], got["maybe"], got["path"]) == (Colour.RED, None, Path("a"))
        for wrong in [
            {"colour": "blue"},
            {"mode": "x"},
            {"points": [{"y": 1}]},
            {"counts": {"a": "b"}},
        ]:
            failed = session.call("take", arguments | wrong)
            assert (
                failed["error_kind"] == "invalid_argument" and next(iter(wrong)) in failed["error"]
            )


@pytest.mark.parametrize(
    "helps",
    [
        "Args:\n    a (int): The first,\n        note: long.\n    b: The second.",
        "Parameters\n----------\na : int\n    The first,\n    note: long.\n"
        "b : int\n    The second.",
        ":param int a: The first,\n    note: long.\n:param b: The second.",
    ],
)
def test_each_style_of_docstring_is_read(helps):
    def add(a: int, b: int):
        pass

    add.__doc__ = f"Adds.\n\n{helps}\n\nIt is exact."
    tool = errand.tool(add)
    assert tool.description == "Adds.\n\nIt is exact."
    assert [it["description"] for it in tool.schema["properties"].values()] == [
        "The first, note: long.",
        "The second.",
    ]


def test_methods_and_schemas_of_ones_own_work():
    class Shop:
        stock = 3

        @errand.tool
        def left(self, less: int = 0):
            return self.stock - less

    schema = {"type": "object", "properties": {"per-page": {"type": "integer"}}}
    own = errand.Tool(lambda **given: given, name="web_extract", schema=schema, replace=True)
    with errand.Session(tools=[Shop().left, own]) as session:
        assert session.call("left", {"less": 1}) == {"result": 2}
        assert session.call("web_extract", {"per-page": "5"}) == {"per-page": 5}


def test_what_cannot_be_a_tool_is_named():
    def takes(connection: pytest.Item):
        pass

    with pytest.raises(TypeError, match="argument connection of the tool takes"):
        errand.tool(takes)
    with pytest.raises(TypeError, match="name each argument"):
        errand.tool(lambda *rest: None)
    with pytest.raises(errand.Error, match="that name is taken"):
        errand.Session(tools=[errand.Tool(lambda: None, name="terminal")])


def test_a_config_is_a_dict_or_a_file_and_is_checked(tmp_path, caplog):
    file = tmp_path / "errand.yaml"
    file.write_text("terminal:\n  backend: docker\n  docker_image: a\n")
    defaults = {"terminal": {"docker_image": "b", "docker_network": False}}
    said = errand.Session(file, defaults=defaults).instructions
    assert "image a." in said and "no network" in said
    assert errand.Session(file, overrides={"terminal.backend": "local"}).backend == "local"
    errand.Session({"terminal": {"timout": 5}})
    assert "timout" in caplog.text and "--set" not in caplog.text
    for wrong in [
        {"terminal": {"backend": "dokcer"}},
        {"termnal": {"backend": "docker"}},
        tmp_path / "none",
    ]:
        with pytest.raises(errand.Error) as failure:
            errand.Session(wrong)
        assert failure.value.kind == "invalid_config"
