"""Runs `freeride` in the test's own process, which saves the half second that a new one takes."""

import contextlib
import io
import signal
import subprocess

from freeride.cli import main

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def freeride(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            main(list(map(str, arguments)))
    except SystemExit as leaving:
        return subprocess.CompletedProcess(arguments, leaving.code or 0, stdout.getvalue(), stderr.getvalue())
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def resume(*arguments):
    return freeride("run", "--device=cpu", "--resume", *arguments)
