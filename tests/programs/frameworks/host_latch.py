"""Stands in for a GPU's stream where there is none: the thread that queues a stop is the one that waits at it."""

import time

from freeride.hooks.latch import Latch, Stop


class HostLatch(Latch):
    def queue(self, number):
        self.fields.reached = number
        while not Stop(self, number).opened_ns:
            time.sleep(0.0002)
