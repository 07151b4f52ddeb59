"""Starts the agent of `freeride launch` again whenever it is killed or crashes. Its argument is the command, in JSON.

It runs as a script, with the standard library alone, so it takes little memory.
"""

import json
import signal
import subprocess
import sys
import time

# A scheduler may send these to every process of a job, as a warning that is meant for the trainer.
SCHEDULERS_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# An agent that fails sooner could not start, and would not the next time either.
STARTED_AFTER_S = 10
PAUSE_S = (0.5, 60.0)


def ignore_the_schedulers_signals() -> None:
    for number in SCHEDULERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def main() -> None:
    ignore_the_schedulers_signals()
    pause_s, longest_pause_s = PAUSE_S
    while True:
        start_s = time.monotonic()
        exit_code = subprocess.call(json.loads(sys.argv[1]))
        has_started = time.monotonic() - start_s >= STARTED_AFTER_S
        if exit_code == 0 or (exit_code > 0 and not has_started):
            return
        pause_s = PAUSE_S[0] if has_started else min(2 * pause_s, longest_pause_s)
        time.sleep(pause_s)


if __name__ == "__main__":
    main()
