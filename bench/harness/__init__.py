"""What several benchmarks share: reports, inputs, side work, and the rig that measures it beside a pipeline."""

import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent.parent

# Python puts a command's folder first on the path. There, kernels.py would hide the package that transformers imports.
if str(BENCH) in sys.path:
    sys.path.remove(str(BENCH))
    sys.path.append(str(BENCH))
