"""Built-in side tasks. They use only the public task API.

Each module also has `check`, which takes the task's arguments and refuses bad ones at submit time. So
importing one must be quick: torch, Arrow, SciPy and CuPy are imported where they are used.
"""
