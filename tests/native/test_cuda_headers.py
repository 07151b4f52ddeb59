"""The gate and the guard declare the driver's calls themselves. This compares them with NVIDIA's headers.

The stand-in driver cannot, since it was written to the same declarations.
"""

import functools
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers import ROOT

HEADERS = Path(sys.prefix, "cuda-headers/nvidia/cu13/include")
pytestmark = [pytest.mark.lane("untimed"), pytest.mark.skipif(not HEADERS.exists(), reason="run make dev")]
each_library = pytest.mark.parametrize("library", ["gate", "guard"])
OLDEST_CUDA = 12000


class Form(NamedTuple):
    """One of the functions that cuGetProcAddress gives for a name."""

    base: str
    since: int
    per_thread: bool
    parameters: list[str]
    name: str = ""
    body: str = ""


def split(parameters):
    return [each.strip() for each in parameters.split(",") if each.strip() != "void"]


def preprocess(*arguments):
    return subprocess.check_output(["cc", "-E", "-P", "-std=gnu17", *arguments], text=True)


@functools.cache
def declarations():
    """By exported name. NVIDIA's internal switch shows the older forms too."""
    text = preprocess("-D__CUDA_API_VERSION_INTERNAL", "-DCUDA_ENABLE_DEPRECATED", HEADERS / "cuda.h")
    return {name: split(each) for name, each in re.findall(r"CUresult\s+(cu\w+)\s*\((.*?)\);", text, re.DOTALL)}


@functools.cache
def forms():
    """Those that a supported CUDA can ask for."""
    pattern = r"CUDAAPI \*PFN_(\w+?)_v(\d{4,5})(_pt\w+)?\)\s*\((.*?)\);"
    found = re.findall(pattern, (HEADERS / "cudaTypedefs.h").read_text(), re.DOTALL)
    every = [Form(base, int(since), bool(suffix), split(parameters)) for base, since, suffix, parameters in found]
    oldest = {form.base: chosen(every, form.base, OLDEST_CUDA, False) for form in every}
    return [form for form in every if not oldest[form.base] or form.since >= oldest[form.base].since]


def chosen(among, base, version, per_thread):
    fitting = [each for each in among if each.base == base and each.since <= version and each.per_thread <= per_thread]
    return max(fitting, key=lambda each: (each.since, each.per_thread), default=None)


@functools.cache
def source(library):
    return preprocess("-D_GNU_SOURCE", f"-I{ROOT / 'native'}", *sorted((ROOT / "native" / library).glob("*.c")))


@functools.cache
def wrappers(library):
    pattern = r'CUresult (cu\w+) \(([^)]*)\) \{(.*?)hook_\1 = \{ "\1", "(\w+)", (\d+),\s*([01])'
    found = [
        Form(base, int(since), per_thread == "1", split(parameters), name, body)
        for name, parameters, body, base, since, per_thread in re.findall(pattern, source(library), re.DOTALL)
    ]
    assert len(found) == source(library).count('section("freeride_hooks")') > 0
    return found


def declared(name):
    return declarations().get(name) or declarations()[re.sub("_pt(sz|ds)$", "", name)]


def passes_on(ours, theirs):
    if ours[:1] == ["uintptr_t a"]:  # the list that forwards any integers and pointers
        return len(ours) >= len(theirs) and not any(re.match(r"(float|double) \w", each) for each in theirs)
    return len(ours) == len(theirs)


@each_library
def test_every_call_has_the_drivers_parameters(library):
    pattern = r'\(CUresult\(\*\) \(([^)]*)\)\)driver_function\(&cache_, "(\w+)"'
    own_calls = [(name, split(parameters)) for parameters, name in re.findall(pattern, source(library))]
    calls = own_calls + [(each.name, each.parameters) for each in wrappers(library)]
    assert own_calls and not [name for name, parameters in calls if not passes_on(parameters, declared(name))]


@each_library
def test_each_cuda_version_is_given_its_own_form_of_a_wrapped_call(library):
    """A form that is missing would be answered with an older one, or go round the wrapper."""
    bases, given = {each.base for each in wrappers(library)}, {}
    for form in (form for form in forms() if form.base in bases):
        wrapper = chosen(wrappers(library), form.base, max(form.since, OLDEST_CUDA), form.per_thread)
        assert wrapper and wrapper.per_thread == form.per_thread, form
        assert len(declared(wrapper.name)) == len(form.parameters), form
        assert given.setdefault(wrapper.name, form) == form


def test_the_guard_finds_each_calls_stream():
    entering = [each for each in wrappers("guard") if "silence_enter(" in each.body]
    assert entering
    for each in entering:
        places = [place for place, parameter in enumerate(declared(each.name)) if re.match(r"CUstream \w", parameter)]
        taken = re.findall(r"silence_enter\([^;]*\(CUstream\)\(([a-k])\)", each.body)
        assert ["abcdefghijk"[place] for place in places] == taken, each.name


@each_library
def test_every_way_to_begin_a_capture_is_seen(library):
    beginnings = {form.base for form in forms() if re.match(r"cuStreamBegin\w*apture", form.base)}
    assert beginnings and beginnings <= {each.base for each in wrappers(library)}


def test_the_gate_sees_every_call_that_takes_a_memory_handle():
    """A swappable allocation's handle is the gate's own, and means nothing to the driver."""
    is_a_handle = re.compile(r"CUmemGenericAllocationHandle\w* (?!mcHandle)\w").match
    takers = {form.base for form in forms() if any(map(is_a_handle, form.parameters))}
    assert takers and takers <= {each.base for each in wrappers("gate")}
