"""Tries three fixes side by side, each in a fork, and keeps the one whose tests pass.

It needs a container backend whose image has Python:

    TERMINAL_ENV=docker python examples/three_fixes.py
"""

import asyncio

import errand

BUGGY = "def median(values):\n    return values[len(values) // 2]\n"
TESTS = """from stats import median
assert median([3, 1, 2]) == 2
assert median([4, 1, 2, 3]) == 2.5
"""
FIXES = [
    "sorted(values)[len(values) // 2]",
    "sum(sorted(values)[(len(values) - 1) // 2 : len(values) // 2 + 1]) / (2 - len(values) % 2)",
    "max(values) - min(values)",
]


async def attempt(
    session: errand.AsyncSession, start: errand.Checkpoint, fix: str
) -> errand.Checkpoint | None:
    async with await session.fork(start) as fork:
        edit = {"path": "stats.py", "old_string": "values[len(values) // 2]", "new_string": fix}
        await fork.call("patch", edit)
        tests = await fork.exec(["python3", "-B", "test_stats.py"])
        print("passes:" if tests.exit_code == 0 else "fails: ", fix)
        return await fork.checkpoint(fix) if tests.exit_code == 0 else None


async def main() -> None:
    own = {"checkpoints.enabled": True, "terminal.container_persistent": False}
    async with errand.AsyncSession(overrides=own) as session:
        await session.write_bytes("stats.py", BUGGY.encode())
        await session.write_bytes("test_stats.py", TESTS.encode())
        start = await session.checkpoint("the bug")
        results = await asyncio.gather(*(attempt(session, start, fix) for fix in FIXES))
        if best := next(filter(None, results), None):
            await session.restore(best)
            print(await session.diff(start))


asyncio.run(main())
