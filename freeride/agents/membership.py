"""Keeps the node in its Ray cluster through a child process, since Ray ends its drivers when the head dies."""

import asyncio
import contextlib
import logging
import subprocess
from collections.abc import AsyncGenerator

from freeride.agents.node import Node
from freeride.agents.policy.events import Awarded
from freeride.cluster import driver
from freeride.cluster.node_proxy import JOINED, LEAVE_LIMIT_S

# Each try loads Ray, which takes a second or two of a core.
REJOIN_DELAY_S = (1.0, 30.0)

log = logging.getLogger("freeride")


async def keep(node: Node, head: str) -> None:
    """Never raises: without the cluster the agent still runs its tasks, and takes others from the shared queue."""
    delay_s, said = REJOIN_DELAY_S[0], ""

    def say(news: str) -> None:
        nonlocal said
        if news != said:
            log.info("cluster: %s", said := news)

    while True:
        news = ""
        try:
            async with contextlib.aclosing(_news_of_a_member(head)) as lines:
                async for news in lines:
                    say(news)
                    if news.startswith(JOINED):
                        delay_s = REJOIN_DELAY_S[0]
        except OSError as error:
            news = f"cannot join: {error}"
        node.handle(Awarded(frozenset(), until_ns=0))
        say(f"Ray at {head} does not answer" if not news or news.startswith(JOINED) else news)
        await asyncio.sleep(delay_s)
        delay_s = min(2 * delay_s, REJOIN_DELAY_S[1])


async def _news_of_a_member(head: str) -> AsyncGenerator[str, None]:
    proxy = await asyncio.create_subprocess_exec(
        *driver.command("node_proxy", head),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert proxy.stdin and proxy.stdout
    try:
        async for line in proxy.stdout:
            yield line.decode(errors="replace").strip()
    finally:
        proxy.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(proxy.wait(), LEAVE_LIMIT_S)
        with contextlib.suppress(ProcessLookupError):
            proxy.kill()
        await proxy.wait()
