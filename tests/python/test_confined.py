"""On the confined backend, an adapter's sandbox is not the user's project."""

import asyncio
import os

from errand.inspect_ai import ErrandSandbox
from errand.pydantic_ai import ErrandWorkspaceBackend


def test_each_sample_has_a_directory_of_its_own(session):
    project = session.exec(["pwd"]).stdout.decode().strip()

    async def run():
        samples = [await ErrandSandbox.sample_init("task", None, {}) for _ in range(2)]
        one, other = (sample["default"] for sample in samples)
        await one.write_file("answer", "42")
        place = (await one.exec(["pwd"])).stdout.strip()
        for path in ("answer", f"{place}/answer", project):
            assert not (await other.exec(["test", "-e", path])).success, path
        for sample in samples:
            await ErrandSandbox.sample_cleanup("task", None, sample, False)
        assert not os.path.exists(place)

    asyncio.run(run())


def test_a_ref_leads_back_to_its_workspace(session):
    async def run():
        first = ErrandWorkspaceBackend()
        await first.run("echo 42 >answer", shell=True)
        again = ErrandWorkspaceBackend(ref=first.ref)
        assert (await again.run(["cat", "answer"])).stdout == "42\n"
        assert session.exec(["test", "-e", "answer"]).exit_code == 1
        place = await again.working_dir()
        await first.destroy()
        assert not os.path.exists(place)

    asyncio.run(run())
