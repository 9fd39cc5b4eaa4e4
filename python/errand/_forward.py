"""A port of this machine that leads to one of the backend."""

from typing import TypeVar

from ._exchange import Exchange
from ._inbox import run_blocking

Self = TypeVar("Self", bound="Forward")


class Forward:
    """It stays open until `close`, the end of its `with` block, or the end of its session.

    Attributes:
        port: The port on this machine's 127.0.0.1.
    """

    def __init__(self, _exchange: Exchange, port: int) -> None:
        self._exchange = _exchange
        self.port = port

    @property
    def address(self) -> str:
        """Such as `127.0.0.1:40123`."""
        return f"127.0.0.1:{self.port}"

    def close(self) -> None:
        """Closes the port and its connections. That does not wait for the backend."""
        if self._exchange.last is None and not self._exchange.link.why_gone:
            self._exchange.inbox.blocking = True
            run_blocking(self._exchange.stop())

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def open_forward(exchange: Exchange, session: tuple[int, str], port: int) -> Forward:
    if not 0 < port < 1 << 16:
        raise ValueError("a port is a number from 1 to 65535")
    opened = await exchange.begin({"in": [*session, {"forward": port}]})
    return Forward(exchange, opened.json)
