"""The same tests run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import collections
import os
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.backends.cudnn.allow_tf32 = False  # vision towers are compared in fp32
TILE_CACHE = tempfile.TemporaryDirectory()
os.environ["ROPE_TRITON_CACHE_DIR"] = TILE_CACHE.name
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # skips its trial builds
os.environ["ROPE_TRITON_AUTOTUNE"] = "0"  # the tuner's own tests turn it on

from hypothesis import settings

from bench import quick_interpreter
from rope_triton._launch import plans, runtime, tuner
from tests import interpreter_fixes

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=12)
settings.load_profile("quick")
if runtime.INTERPRETED:
    interpreter_fixes.install()
    quick_interpreter.install()

LAUNCHES = []
make_launcher = runtime.make_launcher


def make_recording_launcher(binding, device):
    launch = make_launcher(binding, device)

    def record(*args):
        with torch.profiler.record_function("launch"):
            launch(*args)
        LAUNCHES.append(binding)

    return record


runtime.make_launcher = make_recording_launcher


@pytest.fixture
def launches():
    """The `Binding` of each Triton launch since the test began."""
    LAUNCHES.clear()
    return LAUNCHES


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="run tests that download a model")
    parser.addoption("--slow", action="store_true", help="run tests that take minutes")


def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("one_in"):
            if seen[item.function] % mark.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for name in ("download", "slow"):
        if item.get_closest_marker(name) and not item.config.getoption(name):
            pytest.skip(f"needs --{name}")


@pytest.fixture(params=["kernel", "reference"])
def backend(request, monkeypatch, launches):
    """Run a test on the kernels and on the PyTorch backend, and check that each one did run."""
    if request.param == "reference":
        monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    yield request.param
    assert bool(launches) == (request.param == "kernel")


@pytest.fixture
def use_tile(monkeypatch):
    """Force a tile on the calls that follow."""

    def use(tile):
        plans.known.clear()
        monkeypatch.setattr(tuner, "choose_tile", lambda *_: (tile, True))

    yield use
    plans.known.clear()
