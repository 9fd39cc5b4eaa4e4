"""Runs a script that awaits at its top level."""

import asyncio
from typing import Any, Coroutine

# One loop serves all the scripts of an interpreter, so that what one opened works in the next.
loop = asyncio.new_event_loop()


async def attempt(script: "Coroutine[Any, Any, Any]") -> "tuple[Any, Exception | None]":
    """Catches the error here, so that its traceback has none of the loop's frames."""
    try:
        return await script, None
    except Exception as error:
        return None, error


def run(script: "Coroutine[Any, Any, Any]") -> Any:
    global loop
    if loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        value, error = loop.run_until_complete(attempt(script))
    except KeyboardInterrupt:
        # Its tasks would otherwise go on during the next script that awaits.
        tasks = asyncio.all_tasks(loop)
        for task in tasks:
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks))
        raise KeyboardInterrupt from None
    if error is not None:
        raise error
    return value
