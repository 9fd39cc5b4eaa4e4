"""The execution runtime for AI agents: a terminal, scripts that call tools, and file and web
tools, on this machine, in a container, over SSH or on a cluster.

    with errand.Session({"terminal": {"backend": "docker"}}) as session:
        print(session.call("terminal", {"command": "uname"}))
"""

import sys

if sys.hexversion < 0x030A0000:
    raise ImportError("`import errand` needs Python 3.10 or later. The errand command works here.")

from ._blocking import Process, Session
from ._checkpoints import Changes, Checkpoint, Restored
from ._forward import Forward
from ._process import AsyncProcess
from ._session import AsyncSession
from ._tools import Tool, tool
from ._types import (
    CallRequest,
    Completed,
    Copied,
    Error,
    ExecTimeout,
    FileInfo,
    Image,
    Result,
    Snapshot,
    ToolError,
)
from ._workspaces import Applied, Withheld, Workspace

__all__ = [
    "Applied",
    "AsyncProcess",
    "AsyncSession",
    "CallRequest",
    "Changes",
    "Checkpoint",
    "Completed",
    "Copied",
    "Error",
    "ExecTimeout",
    "FileInfo",
    "Forward",
    "Image",
    "Process",
    "Restored",
    "Result",
    "Session",
    "Snapshot",
    "Tool",
    "ToolError",
    "Withheld",
    "Workspace",
    "tool",
]
