"""The calls that are timed. Each checks its result, and returns its milliseconds."""

import hashlib
import os
import shlex
from collections import Counter
from pathlib import Path

from agents import Agent, Object
from measure import expect

ON_TARGET = Path(__file__).parent / "on_target"
SEED = f"sh -c {shlex.quote((ON_TARGET / 'seed.sh').read_text())}"


def script(name: str, turn: int = 0, project: str = "") -> str:
    source = (ON_TARGET / f"{name}.py").read_text()
    return source.replace('TURN, PROJECT = 0, ""', f"TURN, PROJECT = {turn}, {project!r}")


def check_page(result: Object) -> None:
    lines = result["content"].splitlines()[:200]
    wanted = [f"{n + 1}|file 00 line {n:03} of the sample, with words" for n in range(200)]
    expect(lines == wanted, "the file's 200 lines", result)


class Workloads:
    """An agent in a sample project of its own. No two calls are alike, so none can be cached."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.turns: Counter[str] = Counter()
        name = f"bench-{os.urandom(4).hex()}"
        agent.shell(f"mkdir {name} && cd {name} && {SEED}")
        # Hermes's remote scripts do not start in the session's directory.
        self.project = agent.shell("pwd") + "/project"

    def turn(self, workload: str) -> int:
        self.turns[workload] += 1
        return self.turns[workload] - 1

    def bare_python(self) -> float:
        """A floor, timed on the target: Pythons differ, in what their `site` imports above all."""
        return float(self.agent.shell(f"python3 -c {shlex.quote(script('floor'))}"))

    def echo(self) -> float:
        word = f"hello-{self.turn('echo')}"
        result, took = self.agent.call("terminal", command=f"echo {word}")
        expect((result["output"], result["exit_code"]) == (word, 0), word, result)
        return took

    def read(self) -> float:
        limit = 200 + self.turn("read") % 1800
        result, took = self.agent.call("read_file", path="project/0.txt", limit=limit)
        check_page(result)
        return took

    def write(self) -> float:
        """Replaces a file, which costs more than making one."""
        content = f"{self.turn('write'):09} {'x' * 39}\n" * 200
        result, took = self.agent.call("write_file", path="written.txt", content=content)
        expect(result["bytes_written"] == 10_000, "10,000 bytes written", result)
        digest = self.agent.shell("md5sum written.txt")
        expect(digest.startswith(hashlib.md5(content.encode()).hexdigest()), "that text", digest)
        return took

    def patch(self) -> float:
        turn = self.turn("patch")
        old = f"patched {turn}." if turn else "line 050"
        new = f"patched {turn + 1}."
        result, took = self.agent.call(
            "patch", path="project/2.txt", old_string=old, new_string=new
        )
        expect(result["success"] and new in result["diff"], "a change", result)
        return took

    def search(self) -> float:
        limit = 50 + self.turn("search")
        result, took = self.agent.call(
            "search_files", pattern=r"marker_\d+_", path="project", limit=limit
        )
        expect(result["total_count"] == 10, "10 markers", result)
        return took

    def execute(self, code: str, calls: int) -> tuple[str, float]:
        result, took = self.agent.call("execute_code", code=code)
        outcome = result["status"], result["tool_calls_made"]
        expect(outcome == ("success", calls), f"success after {calls} calls", result)
        return result["output"].strip(), took

    def print_one(self) -> float:
        output, took = self.execute("print(1)", 0)
        expect(output == "1", "1", output)
        return took

    def reads(self) -> float:
        # Its limits stay clear of those of `read`.
        turn = 1800 - self.turn("reads") % 900
        output, took = self.execute(script("reads", turn, self.project), 20)
        expect(output == "20", "20 whole files", output)
        return took

    def patches(self) -> float:
        turn = self.turn("patches")
        output, took = self.execute(script("patches", turn, self.project), 11)
        changed = self.agent.shell(f"grep -l marker_{turn + 1}_ project/* | wc -l")
        expect(output == changed == "10", "10 changed files", (output, changed))
        return took

    def calls(self, count: int) -> list[float]:
        """The time of each call, as the script sees it."""
        output, _ = self.execute(script("calls", count, self.project), count)
        expect(len(output.split()) == count, f"{count} whole files", output)
        return [float(word) for word in output.split()]

    def job(self) -> float:
        word = f"job-{self.turn('job')}"
        started, took = self.agent.call("terminal", command=f"echo {word}", background=True)
        result, _ = self.agent.call("process", action="wait", session_id=started["session_id"])
        expect((result["output"].strip(), result["exit_code"]) == (word, 0), word, result)
        return took
