"""Two stages that take turns, each under its own agent: DIR DEVICE DIR DEVICE. And a task that slows the second."""

import ctypes
import itertools
import mmap
import os
import sys
import time

import freeride

STAGE_S = 0.006


def touches():
    with open("touches", "r+b") as file:
        return ctypes.c_uint64.from_buffer(mmap.mmap(file.fileno(), 8))


@freeride.task
def contends(ctx, out):
    count, lines, first = touches(), ctx.output(out), None
    for number in ctx.steps(itertools.count()):
        if first is None:
            print(first := number)
        count.value += 1
        time.sleep(0.0005)
        lines.write(number)
        if os.path.exists("enough") and number > first + 20:
            break


def main():
    (from_first, to_second), (from_second, to_first) = os.pipe(), os.pipe()
    is_second = os.fork() == 0
    os.close(to_second if is_second else to_first)
    os.environ["FREERIDE_DIR"], device = sys.argv[3:5] if is_second else sys.argv[1:3]
    count, seen = touches(), 0
    while True:
        freeride.step()
        if not is_second:
            time.sleep(STAGE_S)
            os.write(to_second, b".")
        with freeride.bubble(device):
            if not os.read(from_first if is_second else from_second, 1):
                return
        if is_second:
            time.sleep(STAGE_S)
            print("slowed" if count.value > seen else "clear")
            time.sleep(2 * STAGE_S * (count.value > seen))
            seen = count.value
            os.write(to_first, b".")


if __name__ == "__main__":
    main()
