"""errand as an environment of mini-swe-agent.

Set `environment_class: errand.mini_swe_agent.ErrandEnvironment`.
"""

import functools
import os
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from . import Error, ExecTimeout, Session
from ._adapting import FOR_EVALUATIONS, MAX_OUTPUT, image_settings, shell_code, text

__all__ = ["ErrandEnvironment", "ErrandEnvironmentConfig"]

FINISHED = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class ErrandEnvironmentConfig(BaseModel):
    """`config` is errand's, as a dict or a path. The others are as for mini-swe-agent's Docker."""

    config: dict[str, Any] | str | None = None
    image: str | None = None
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-c"]


class ErrandEnvironment:
    """A throwaway sandbox, which goes at `cleanup` or when this object does."""

    def __init__(self, **settings: Any) -> None:
        self.config = ErrandEnvironmentConfig(**settings)
        overrides = {"terminal.container_persistent": False, **image_settings(self.config.image)}
        self.session = Session(self.config.config, overrides=overrides, defaults=FOR_EVALUATIONS)
        # A sandbox that cannot start is the owner's to mend, and so must fail here.
        self.session.stat("/")

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        config = self.config
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            done = self.session.exec(
                [*config.interpreter, action.get("command", "")],
                cwd or config.cwd or None,
                {**forwarded, **config.env},
                timeout=timeout or config.timeout or None,
                merge_stderr=True,
                keep_last=MAX_OUTPUT,
            )
        except (OSError, Error) as why:
            return {
                "output": text(why.stdout) if isinstance(why, ExecTimeout) else "",
                "returncode": -1,
                "exception_info": f"The command failed: {why}",
                "extra": {"exception_type": type(why).__name__, "exception": str(why)},
            }
        output = text(done.stdout)
        first, _, rest = output.lstrip().partition("\n")
        if first.strip() == FINISHED and done.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        remark = "Only the end of the output was kept." if done.truncated else ""
        return {"output": output, "returncode": shell_code(done), "exception_info": remark}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self._settings(), **self._uname, **more}

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self._settings(), "environment_type": kind}}}

    def cleanup(self) -> None:
        self.session.close()

    def _settings(self) -> dict[str, Any]:
        # errand's config may hold secrets, which do not belong in a trajectory.
        return self.config.model_dump(mode="json", exclude={"config"})

    @functools.cached_property
    def _uname(self) -> dict[str, str]:
        """Of the sandbox, since the prompts describe where commands run."""
        done = self.session.exec(["sh", "-c", "for part in s n r v m; do uname -$part; done"])
        names = ("system", "node", "release", "version", "machine")
        return dict(zip(names, text(done.stdout).splitlines(), strict=False))
