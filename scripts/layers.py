"""Checks that the imports of the Rust code point one way. Run it from the repository's root.

In every crate, no modules of one parent import each other in a circle, and none imports an item of
the crate's root. In the library, a module imports only those after it in LAYERS. A re-export counts
as the module that defines the item. Unit tests are exempt, and so are the bodies of macros, whose
paths start where they are used.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = {
    "src/main.rs": ["cli", "serve"],
    "src/lib.rs": "named session tools tool targets parser network config output json".split(),
    "drivers/core/src/lib.rs": (
        "conformance container connect observed resident bare command provider backend defaults"
        " guest images host streams"
    ).split(),
}

DEFINITION = r"\b(?:fn|struct|enum|trait|type|const|static)"

Name = tuple[str, ...]


def code_of(file: Path) -> str:
    """The file less its unit tests, comments and strings."""
    tests = r"#\[cfg\(test\)\]\n(mod \w+ \{.*?\n\}|(pub\S* )?(mod|use) .*?;)"
    text = re.sub(tests, "", file.read_text(), flags=re.S)
    return re.sub(r'//[^\n]*|r(#*)".*?"\1|\'(?:\\.|")\'|"(?:\\.|[^"\\])*"', "", text, flags=re.S)


def expand(tree: str) -> Iterator[Name]:
    """Each path in the tree of a `use`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group:
        paths = ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())
        yield from expand(tree[: group.start()] + paths + tree[group.end() :])
    else:
        yield from (tuple(path.split()[0].split("::")) for path in tree.split(",") if path.strip())


class Crate:
    def __init__(self, root: Path) -> None:
        self.code: dict[Name, str] = {}
        self.load((), root, root.parent)

    def load(self, module: Name, file: Path, folder: Path) -> None:
        self.code[module] = code_of(file)
        for child in re.findall(r"\bmod (\w+);", self.code[module]):
            self.load((*module, child), folder / f"{child}.rs", folder / child)

    def uses(self, module: Name) -> Iterator[Name]:
        for tree in re.findall(r"\buse ([^;]+);", self.code[module]):
            yield from expand(tree)

    def resolve(self, module: Name, path: Name) -> Name | None:
        """The module that defines what `path` names in `module`; None if another crate does."""
        if path[0] not in ("crate", "self", "super") and (*module, path[0]) not in self.code:
            return None
        for part in path:
            if part in ("crate", "self", "super"):
                module = {"crate": (), "self": module, "super": module[:-1]}[part]
            elif (*module, part) in self.code:
                module = (*module, part)
            else:
                used = next((use for use in self.uses(module) if use[-1] == part), None)
                if not used and not re.search(
                    rf"{DEFINITION} {re.escape(part)}\b", self.code[module]
                ):
                    # The module has it from a `use` with a star.
                    used = next((use for use in self.uses(module) if use[-1] == "*"), None)
                return self.resolve(module, used) if used else module
        return module

    def imports(self) -> Iterator[tuple[Name, Name]]:
        for module, code in self.code.items():
            code = re.sub(r"\buse [^;]+;|^macro_rules!.*?\n\}", "", code, flags=re.S | re.M)
            inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", code)
            for path in [*self.uses(module), *(tuple(path.split("::")) for path in inline)]:
                if (source := self.resolve(module, path)) is not None:
                    yield module, source


def faults(root: Path) -> Iterator[str]:
    crate, order = Crate(root), LAYERS.get(str(root), [])
    if order:
        unplaced = {module[0] for module in crate.code if module} - set(order)
        yield from (f"give {name} a place in LAYERS" for name in unplaced)
    graph: dict[str, set[str]] = {}
    for module, source in crate.imports():
        if module and not source:
            yield f"{'::'.join(module)} imports from the crate's root"
        pairs = enumerate(zip(module, source, strict=False))
        fork = next((at for at, (a, b) in pairs if a != b), None)
        if fork is not None:
            user, used = ("::".join(name[: fork + 1]) for name in (module, source))
            graph.setdefault(user, set()).add(used)
            if user in order and used in order and order.index(used) < order.index(user):
                yield f"{'::'.join(module)} imports {'::'.join(source)}, which is above it"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as circle:
        yield "these import each other: " + " -> ".join(reversed(circle.args[1]))


def main() -> None:
    roots = [Path("src/main.rs"), Path("src/lib.rs"), *Path("drivers").glob("*/src/lib.rs")]
    found = {f"{root}: {fault}" for root in roots if root.exists() for fault in faults(root)}
    sys.exit("\n".join(sorted(found)) or None)


if __name__ == "__main__":
    main()
