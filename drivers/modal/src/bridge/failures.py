"""Maps the bridge's exceptions to errand's error kinds, each with a cause and a remedy."""

import contextlib
import logging

from modal import exception
from modal.config import config

CONFIG = "invalid_config"
LOST = "backend_lost"
UNAVAILABLE = "backend_unavailable"

REMEDIES: list[tuple[type[BaseException], str, str]] = [
    (
        exception.AuthError,
        CONFIG,
        "check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`",
    ),
    (exception.PermissionDeniedError, CONFIG, "check what the Modal token is allowed"),
    (exception.ImageBuildError, CONFIG, "check terminal.modal_image"),
    (exception.ConflictError, UNAVAILABLE, "try again later"),
    (exception.InvalidError, CONFIG, "check terminal.modal_image and the container limits"),
    (
        exception.ResourceExhaustedError,
        UNAVAILABLE,
        "try again later, or remove a sandbox (`errand sandbox list` shows errand's)",
    ),
    (exception.ConnectionError, UNAVAILABLE, "check the network"),
    (PermissionError, CONFIG, "check terminal.sandbox_dir"),
]


class Failure(Exception):
    """An error whose message is already fit for a user."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def describe(error: BaseException, action: str) -> dict[str, str]:
    if isinstance(error, Failure):
        kind, message = error.kind, str(error)
    else:
        known = ((kind, remedy) for cls, kind, remedy in REMEDIES if isinstance(error, cls))
        kind, remedy = next(known, (UNAVAILABLE, "try again later"))
        message = f"cannot {action}: {type(error).__name__} ({error}); {remedy}"
    return {"kind": kind, "message": masked(message)}


def masked(text: str) -> str:
    """Hides Modal's credentials in `text`, since a server's error may quote them."""
    for name in ("token_secret", "access_token", "oauth_refresh_token"):
        with contextlib.suppress(KeyError):
            if secret := config.get(name):
                text = text.replace(str(secret), "[secret]")
    return text


class Masking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def mask_logs() -> None:
    """Sends every log through one masking handler, in place of the SDK's own."""
    for name in list(logging.root.manager.loggerDict):
        logging.getLogger(name).handlers.clear()
    handler = logging.StreamHandler()
    handler.setFormatter(Masking())
    logging.basicConfig(handlers=[handler], force=True)
