"""The request that holds a session open, and that brings its events and its questions."""

import weakref
from typing import Any

from . import _link
from ._callbacks import Callbacks, reply_call_ended
from ._exchange import Exchange
from ._inbox import Inbox
from ._link import Frame, Kind, Link, encode

# How many events wait for a reader.
MAX_EVENTS = 128


class Channel(Exchange):
    def __init__(
        self,
        options: dict[str, Any],
        callbacks: Callbacks,
        blocking: bool,
        link: Link | None = None,
        name: str | None = None,
    ) -> None:
        """A fork is given its parent's link, and may take long to open."""
        self.options = options
        # The link holds this channel. A tool or a policy may be a method of the session's owner,
        # which a strong reference from here would keep alive, and the session with it.
        self.callbacks = weakref.ref(callbacks)
        self.events: Inbox[dict[str, Any]] = Inbox(blocking, MAX_EVENTS)
        # It gets the session's description, unless errand refuses the options.
        self.opened: Inbox[dict[str, Any]] = Inbox(blocking or link is None)
        request = encode({"open": options})
        with _link.lock:
            if name is not None:
                link = _link.named_link(name)
            super().__init__(link or _link.shared_link(), blocking)
            self.link.request(self.receive, self.id, request, b"")

    def receive(self, frame: Frame) -> None:
        if frame.kind == Kind.ASK:
            if callbacks := self.callbacks():
                callbacks.start(self.link, frame)
            else:
                reply_call_ended(self.link, frame)
        elif frame.kind != Kind.EVENT:
            super().receive(frame)
            self.opened.close()
            self.events.close()
        elif self.opened.closed:
            self.events.put(frame.json)
        else:
            self.opened.put(frame.json)
            self.opened.close()

    def cancel(self) -> None:
        self.link.send(Kind.CANCEL, self.id)
