"""A plug-in of Hermes Agent that puts errand behind its terminal, script and file tools."""

import sys
from typing import Any

__all__ = ["register"]

# To replace Hermes's tools, it calls its approval checks, which are not a public interface.
# Later releases have an interface for backends, and keep their own tools.
UNDERSTOOD = ("0.19.0",)


def register(ctx: Any) -> None:
    """Hermes calls this. If it raises, Hermes keeps its own tools."""
    try:
        # Not the package's metadata, which a checkout that was updated in place leaves behind.
        from hermes_cli import __version__ as version

        if version not in UNDERSTOOD and hasattr(ctx, "register_terminal_environment_provider"):
            from ._provider import Provider

            ctx.register_terminal_environment_provider(Provider())
            return
        if version not in UNDERSTOOD:
            raise RuntimeError(
                f"it works with Hermes Agent {', '.join(UNDERSTOOD)} and with the later releases "
                f"that take a plug-in's backend, and this is {version}. "
                "Install one of those, or use `errand mcp` as one of its MCP servers."
            )
        from ._plugin import install

        install(ctx)
    except Exception as why:
        # Hermes would only log it.
        print(f"errand's plug-in is off, and Hermes runs its own tools: {why}", file=sys.stderr)
        raise
