"""Samples, the goals that they are held to, and the rows of the report."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

# A model thinks between calls, and meanwhile the cores sleep and their caches cool.
PAUSE = 0.1


class Failure(Exception):
    """A result was wrong or a step failed, so the figures would mean nothing."""


def expect(holds: object, what: str, seen: object) -> None:
    if not holds:
        raise Failure(f"expected {what}, and got {str(seen)[:2000]}")


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def run(*argv: str | Path, env: Mapping[str, str] | None = None) -> str:
    """The output of a program that must succeed."""
    done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    expect(done.returncode == 0, f"success of {' '.join(map(str, argv))[:300]}", done.stderr)
    return done.stdout


def spawn(argv: list[str], env: Mapping[str, str]) -> float:
    """The milliseconds that a silent program takes, started in the cheapest way there is."""
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(argv[0], argv, env), 0)
    took = since(began)
    expect(status == 0, f"success of {argv}", status)
    return took


def since(began: float) -> float:
    return (time.perf_counter() - began) * 1000


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return since(began)


@dataclass
class Series:
    """The samples of one thing."""

    name: str
    samples: list[float] = field(default_factory=list)

    def take(self, sample: Callable[[], float]) -> None:
        time.sleep(PAUSE)
        self.samples.append(sample())

    def fill(self, rounds: int, sample: Callable[[], float]) -> "Series":
        """Takes `rounds` samples, after one that warms up and does not count."""
        sample()
        for _ in range(rounds):
            self.take(sample)
        return self

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        return sorted(self.samples)[math.ceil(len(self.samples) * 0.99) - 1]


def in_turn(rounds: int, samples: Mapping[str, Callable[[], float]]) -> list[Series]:
    found = [Series(name).fill(0, sample) for name, sample in samples.items()]
    for _ in range(rounds):
        for series in found:
            series.take(samples[series.name])
    return found


@dataclass(frozen=True)
class Verdict:
    goal: str
    reached: str
    holds: bool


def at_most(ours: Series, factor: float, other: Series) -> Verdict:
    ratio = ours.median / other.median
    return Verdict(f"≤ {factor:g} × {other.name}", f"{ratio:.2f} × {other.name}", ratio <= factor)


def faster(ours: Series, factor: float, other: Series) -> Verdict:
    ratio = other.median / ours.median
    return Verdict(f"{factor:g} × faster", f"{figure(ratio)} × faster", ratio >= factor)


def below(ours: Series, limit: float, unit: str) -> Verdict:
    return Verdict(f"≤ {limit:g} {unit}", f"{figure(ours.median)} {unit}", ours.median <= limit)


@dataclass(frozen=True)
class Row:
    workload: str
    backend: str
    ours: Series
    other: Series | None = None
    verdict: Verdict | None = None


def figure(value: float) -> str:
    """A number to about three digits."""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
