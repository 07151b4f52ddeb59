"""Calls the hub for a client. It does so through a child, since the client may be a trainer, which Ray must not end."""

import contextlib
import json
import subprocess
import threading
import time
import weakref
from typing import Any

from freeride.cluster import address, driver
from freeride.errors import NoAgent

# One command asks several things, and should wait for a head that hangs only once.
FAILURE_STANDS_S = 2.0


def _end(proxy: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(OSError), proxy:
        proxy.kill()


class HubClient:
    def __init__(self, head: str) -> None:
        self._head = head
        self._lock = threading.Lock()
        self._proxy: subprocess.Popen[str] | None = None
        self._failure, self._failed_until_s = "", 0.0

    def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            if time.monotonic() < self._failed_until_s:
                raise NoAgent(self._failure)
            try:
                if self._proxy:
                    with contextlib.suppress(NoAgent):  # it may belong to a head that has been replaced
                        return self._exchange(method, *arguments)
                return self._exchange(method, *arguments)
            except NoAgent as error:
                self._failure, self._failed_until_s = str(error), time.monotonic() + FAILURE_STANDS_S
                raise

    def _exchange(self, *request: object) -> Any:
        try:
            address.require_listener(self._head)
            proxy = self._proxy or self._start()
            assert proxy.stdin and proxy.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=proxy.stdin, flush=True)
            if not (line := proxy.stdout.readline()).endswith("\n"):
                raise NoAgent(f"Ray at {self._head} did not answer: see `ray status`")
            if "error" in (reply := json.loads(line)):
                raise NoAgent(reply["error"])
            return reply["value"]
        except BaseException:
            if self._proxy:
                self._hang_up()
                self._proxy = None
            raise

    def _start(self) -> "subprocess.Popen[str]":
        self._proxy = subprocess.Popen(
            driver.command("hub_proxy", self._head),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        self._hang_up = weakref.finalize(self, _end, self._proxy)
        return self._proxy
