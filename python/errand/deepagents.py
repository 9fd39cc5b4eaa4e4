"""errand as a backend of deepagents: `create_deep_agent(backend=ErrandSandbox(session))`."""

import os

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from . import Error, ExecTimeout, Session
from ._adapting import MAX_OUTPUT, in_a_shell, shell_code, text

__all__ = ["ErrandSandbox"]

CODES: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class ErrandSandbox(BaseSandbox):
    """Runs on `session`, which stays yours to close.

    A command gets `timeout` seconds unless the agent asks for others; 0 is no limit.
    """

    def __init__(self, session: Session, *, timeout: int = 180) -> None:
        self.session = session
        self._timeout = timeout
        self._id = f"errand-{os.urandom(6).hex()}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = (self._timeout if timeout is None else timeout) or None
        try:
            done = self.session.exec(
                in_a_shell(command), timeout=seconds, merge_stderr=True, keep_last=MAX_OUTPUT
            )
        except ExecTimeout as late:
            return ExecuteResponse(
                f"{text(late.stdout)}\n[Command timed out after {seconds}s]", 124
            )
        except Error as why:
            if why.kind not in ("invalid_argument", "too_large"):
                raise
            return ExecuteResponse(f"Nothing ran: {why}", 126)
        return ExecuteResponse(text(done.stdout), shell_code(done), done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                self.session.write_bytes(absolute(path), content)
            except (OSError, Error) as why:
                response.error = CODES.get(type(why), str(why))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = self.session.read_bytes(absolute(response.path))
            except (OSError, Error) as why:
                response.error = CODES.get(type(why), str(why))
        return responses


def absolute(path: str) -> str:
    """deepagents takes no other paths."""
    if not path.startswith("/"):
        raise Error("invalid_path", "invalid_argument")
    return path
