"""Compiles the C core with a C compiler alone. Run directly, it builds into the checkout."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parent
PACKAGE_SUBDIR = Path("freeride/_native")

# CI adds -Werror through CFLAGS. A user's compiler may warn of more, and that must not stop an install.
WARNINGS = ["-Wall", "-Wextra", "-Wconversion"]
# After CFLAGS, because the gate's dlsym is only correct as a tail call.
REQUIRED = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-foptimize-sibling-calls", "-fvisibility=hidden", "-pthread"]
# -Bsymbolic: the gate hands out its own wrappers, whoever else exports the driver's names.
SHARED = ["-shared", "-fPIC", "-Wl,-Bsymbolic"]
TARGETS = {
    "libfreeride.so": (["page/*.c", "mps/*.c"], SHARED),
    "libfreeride_gate.so": (["page/*.c", "driver/*.c", "gate/*.c"], [*SHARED, "-ldl"]),
    "libfreeride_guard.so": (["page/*.c", "driver/*.c", "guard/*.c"], [*SHARED, "-ldl"]),
    "freeride-supervisor": (["page/*.c", "mps/*.c", "supervisor/*.c"], []),
}


def build(root: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if shutil.which(compiler[0]) is None:
        raise SystemExit(f"FreeRide needs a C compiler, and found no {compiler[0]!r}: install gcc or clang, or set CC")
    out_dir = root / PACKAGE_SUBDIR
    out_dir.mkdir(parents=True, exist_ok=True)
    flags = [*WARNINGS, *shlex.split(os.environ.get("CFLAGS", "")), *REQUIRED, f"-I{SOURCE_DIR}"]

    def compile_target(name: str) -> None:
        patterns, link_flags = TARGETS[name]
        sources = [str(path) for pattern in patterns for path in sorted(SOURCE_DIR.glob(pattern))]
        subprocess.run([*compiler, *flags, *sources, *link_flags, "-o", str(out_dir / name)], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_target, TARGETS))


if __name__ == "__main__":
    build(SOURCE_DIR.parent)
