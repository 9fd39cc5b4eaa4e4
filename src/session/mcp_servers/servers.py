"""MCP servers as members of hermes_tools. Nothing is asked of the host before a first use."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

    Json = dict[str, Any]
    Send = Callable[[str, Json], Json]
else:
    ModuleType = type(os)

MAX_FOUND = 20


def function(name: str, tool: "Json", server: str, call: "Send") -> "Callable[..., Json]":
    variables = [variable for variable, _, _ in tool["parameters"]]
    spelling = {variable: real for variable, real, _ in tool["parameters"]}
    never_null = {real for _, real, nullable in tool["parameters"] if not nullable}

    def run(*args: "Any", **kwargs: "Any") -> "Json":
        if len(args) > len(variables) or not kwargs.keys().isdisjoint(variables[: len(args)]):
            raise TypeError(f"the arguments do not fit {tool['signature']}")
        kwargs = {**{variables[index]: value for index, value in enumerate(args)}, **kwargs}
        given = {spelling.get(key, key): value for key, value in kwargs.items()}
        unset = {key for key in never_null if given.get(key) is None}
        return call(f"{server}.{tool['name']}", {k: v for k, v in given.items() if k not in unset})

    run.__name__ = run.__qualname__ = name
    run.__doc__ = f"{tool['signature']}\n\n{tool['help']}"
    return run


def outline(tool: "Json") -> str:
    return f"{tool['signature']}  # {tool['summary']}".rstrip(" #")


def server_module(name: str, server: str, call: "Send") -> ModuleType:
    """A server as a module, so that help() works. It has no attribute that could hide a tool."""
    known: "Json" = {}

    def fetch() -> "Json":
        reply = call("?" + server, {})
        known.clear()
        known.update(reply.get("tools", {}))
        return reply

    def overview(_: object) -> str:
        error = fetch().get("error")
        return f"MCP server\n\n{error or os.linesep.join(map(outline, known.values()))}"

    class Server(ModuleType):
        __doc__ = property(overview)
        __all__ = ()

        def __dir__(self) -> "list[str]":
            return list(fetch().get("tools", {}))

        def __getattr__(self, attribute: str) -> "Callable[..., Json]":
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            tool = known.get(attribute)
            if tool is None:
                reply = fetch()
                if "error" in reply:
                    return lambda *args, **kwargs: dict(reply)
                tool = reply["tools"].get(attribute)
            if tool is None:
                import difflib

                near = ", ".join(difflib.get_close_matches(attribute, list(known)))
                advice = f"did you mean {near}?" if near else f"see help({name})"
                raise AttributeError(f"{name} has no tool {attribute} for scripts; {advice}")
            return function(attribute, tool, server, call)

    return Server(name)


def install(module: "Json", servers: "dict[str, str]", finder: str) -> None:
    call = module["_call"]

    def find_tools(words: str = "") -> "list[str]":
        """The signatures of the MCP servers' tools whose names or help hold any of the words, the
        best 20 first. A last item tells of more, or of a server that failed."""
        from concurrent.futures import ThreadPoolExecutor

        wanted = words.lower().split()
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda server: call("?" + server, {}), servers.values()))
        ranked = []
        for tool in (tool for reply in replies for tool in reply.get("tools", {}).values()):
            name, text = tool["signature"].lower().split("(", 1)
            text += tool["help"].lower()
            score = sum(3 if word in name else word in text for word in wanted)
            if score or not wanted:
                ranked.append((-score, outline(tool)))
        found = [line for _, line in sorted(ranked)[:MAX_FOUND]]
        if len(ranked) > MAX_FOUND:
            found.append(f"# {len(ranked) - MAX_FOUND} more match; use a rarer word")
        return found + ["# " + reply["error"] for reply in replies if "error" in reply]

    members: "Json" = {name: server_module(name, server, call) for name, server in servers.items()}
    members[finder] = find_tools
    module.update(members)
    module["__all__"].extend(members)
