"""A hundred clients at once, while the server is killed and started again."""

import asyncio
import os
import time

from e2b import AsyncSandbox
from serving import Server
from support import eventually

CLIENTS = 100
SECONDS = float(os.environ.get("ERRAND_TEST_LOAD_SECONDS", 20))


def test_no_sandbox_leaks_and_no_reply_is_mixed_up(tmp_path):
    outage, rounds, failures = [], [], []

    async def use(word):
        box = await AsyncSandbox.create(metadata={"word": word}, envs={"WORD": word}, timeout=600)
        await box.files.write("/tmp/word", word * 1000)
        for step in range(3):
            said = await box.commands.run(f"echo $WORD {step}; head -c 16 /tmp/word >&2")
            assert (said.stdout, said.stderr) == (f"{word} {step}\n", word)
        assert await box.files.read("/tmp/word") == word * 1000
        assert (await box.get_info()).metadata == {"word": word}
        await box.kill()

    async def client(end):
        while time.monotonic() < end or len(outage) < 2 or rounds[-1:] < outage[-1:]:
            began, word = time.monotonic(), os.urandom(8).hex()
            try:
                await use(word)
                rounds.append(began)
            except AssertionError:
                raise
            except Exception as error:
                assert outage and began < [*outage, began + 1][1], error
                failures.append(word)
                await asyncio.sleep(0.5)

    def restart():
        time.sleep(SECONDS / 2)
        outage.append(time.monotonic())
        server.kill()
        server.start()
        outage.append(time.monotonic())

    async def main():
        end = time.monotonic() + SECONDS
        await asyncio.gather(asyncio.to_thread(restart), *(client(end) for _ in range(CLIENTS)))
        # What the interrupted clients have left is still known, and so ends at its deadline.
        left, pages = [], AsyncSandbox.list()
        while pages.has_next:
            left += await pages.next_items()
        assert {it.metadata["word"] for it in left} <= set(failures)
        for it in left:
            await AsyncSandbox.set_timeout(it.sandbox_id, 1)

    with Server(tmp_path, "--max-sandboxes", str(4 * CLIENTS)) as server:
        asyncio.run(main())
        eventually(lambda: server.leavings() == [])
    print(f"{len(rounds)} sandboxes were used, and {len(failures)} tries met the outage")
