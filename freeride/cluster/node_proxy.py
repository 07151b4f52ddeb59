"""The agent's child, which reports to the hub for it. Its argument is the address of Ray's head.

It prints a line for the agent's log when it joins or fails, and exits on a failure.
"""

import contextlib
import os
import sys
import threading
import time
from typing import TextIO

from freeride.bus import control, messages
from freeride.cluster import address, driver
from freeride.cluster.hub import Queue, Reply
from freeride.errors import NoAgent
from freeride.store.queue import Store
from freeride.system.paths import Paths

NICENESS = 10
LOOK_EVERY_S = 1.0
LEAVE_LIMIT_S = 2.0
JOINED = "joined"


def _wait_for_the_head(head: str, agent: TextIO, is_dismissed: threading.Event) -> None:
    while not is_dismissed.is_set():
        try:
            address.require_listener(head)
            return
        except NoAgent as error:
            print(error, file=agent)
            is_dismissed.wait(LOOK_EVERY_S)


def _take_part(head: str, agent: TextIO, is_dismissed: threading.Event) -> None:
    paths, host = Paths.from_environment(), os.uname().nodename
    queue = Queue(path=str(paths.state), identity=Store(paths.state).identity(make=True) or "")
    agent_id = f"{host} {paths.home}"
    connection = driver.Connection(head)
    connection.start_the_hub()
    awards, name = messages.Awards([], 0), None
    while not is_dismissed.is_set():
        reply: Reply = connection.call("report", agent_id, host, queue, control.ask(paths, awards))
        if reply["queue"]["identity"] != queue["identity"]:
            raise NoAgent(
                f"the cluster's queue is {reply['queue']['path']}, and this node's is another: "
                "set FREERIDE_STATE_DIR to one folder on shared storage"
            )
        if reply["changed_ids"]:
            control.ask(paths, messages.Reload(reply["changed_ids"]))
        awards = messages.Awards(reply["awards"], int(reply["valid_s"] * 1000))
        if awards.task_ids or name is None:
            control.ask(paths, awards)
        if name != reply["name"]:
            name = reply["name"]
            print(f"{JOINED} {head} as {name}", file=agent)
        is_dismissed.wait(reply["round_s"])
    connection.call("leave", agent_id)


def _follow_the_agent(is_dismissed: threading.Event) -> None:
    os.read(0, 1)  # returns when the agent closes the pipe, or dies
    is_dismissed.set()
    time.sleep(LEAVE_LIMIT_S)
    os._exit(0)


def main(head: str) -> None:
    os.nice(NICENESS)
    agent, is_dismissed = driver.take_stdout(), threading.Event()
    threading.Thread(target=_follow_the_agent, args=[is_dismissed], daemon=True).start()
    try:
        _wait_for_the_head(head, agent, is_dismissed)
        if not is_dismissed.is_set():
            _take_part(head, agent, is_dismissed)
    except Exception as error:
        with contextlib.suppress(OSError):
            print(driver.summary(error), file=agent)
    os._exit(0)  # Ray's own shutdown waits for a head that may be gone


if __name__ == "__main__":
    main(sys.argv[1])
