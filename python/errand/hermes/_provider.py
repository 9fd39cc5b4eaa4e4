"""errand as a value of `terminal.backend`, in the releases of Hermes that let a plug-in add one."""

import hashlib
import os
from pathlib import Path
from typing import Any

from agent.terminal_env_provider import TerminalEnvironmentProvider

from .. import Error, Session
from .._adapting import image_settings
from .._link import find_binary
from ._environment import Environment

# With no backend in errand's config, it is not this machine.
DEFAULTS = {"terminal.backend": "docker"}


def config_file() -> Path | dict[str, Any]:
    """Never Hermes's own, whose backend is `errand`."""
    base = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    named, usual = os.environ.get("ERRAND_CONFIG"), base / "errand/config.yaml"
    return Path(named) if named else usual if usual.exists() else {}


class Provider(TerminalEnvironmentProvider):  # type: ignore[misc]
    session_isolated_when_nonpersistent = True

    def __init__(self) -> None:
        with Session(config_file(), defaults=DEFAULTS) as session:
            self.is_container = session.has_own_files
            self.is_remote = session.has_own_files or session.backend == "ssh"

    @property
    def name(self) -> str:
        return "errand"

    @property
    def skip_container_guards(self) -> bool:
        """Hermes still asks before a dangerous command, since a project may be mounted."""
        return False

    def is_available(self) -> bool:
        try:
            return bool(find_binary())
        except Error:
            return False

    def create_environment(
        self,
        *,
        cwd: str,
        timeout: float,
        task_id: str = "default",
        image: str | None = None,
        container_config: dict[str, Any] | None = None,
        **_: object,
    ) -> Environment:
        # Hermes's choice applies where errand's config is silent.
        is_persistent = bool((container_config or {}).get("container_persistent", True))
        defaults = {**DEFAULTS, "terminal.container_persistent": is_persistent}
        own = image_settings(image)
        if task_id != "default":
            own["terminal.sandbox"] = f"hermes-{hashlib.sha256(task_id.encode()).hexdigest()[:16]}"
        session = Session(config_file(), overrides={**own, "toolsets": ["all"]}, defaults=defaults)
        try:
            return Environment(session, cwd, timeout, is_persistent)
        except BaseException:
            session.close()
            raise
