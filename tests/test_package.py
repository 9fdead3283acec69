"""What holds across releases: the names, what users stored, and torch's private API going away."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rope_triton as rt

STORED = Path(__file__).parent / "data" / "stored_v1"


def test_only_public_names_show():
    assert dir(rt) == sorted([*rt.__all__, "__version__"])
    assert len(list(Path(rt.__file__).parent.glob("*.py"))) <= 12


@pytest.mark.versions
def test_ropes_pickled_by_version_1_still_turn_the_same(launches):
    stored = torch.load(STORED / "ropes.pt", weights_only=False)
    for name, rope in stored["ropes"].items():
        got, _ = rope(stored["q"], layout="thd")
        torch.testing.assert_close(got, stored["results"][name], atol=1e-6, rtol=0)
        assert rope.q_gain(torch.arange(3)) is None
    assert len(stored["ropes"]) == 7


@pytest.mark.versions
def test_a_state_dict_of_version_1_still_loads():
    stored, rope = torch.load(STORED / "ropes.pt", weights_only=False), rt.Rope(16, learnable=True)
    rope.load_state_dict(torch.load(STORED / "learnable_state_dict.pt"))
    got, _ = rope(stored["q"], layout="thd")
    torch.testing.assert_close(got, stored["results"]["learnable"], atol=1e-6, rtol=0)


# Some of these serve torch's own public calls too, so they are away only during our import.
WITHOUT = """
import functools, sys, torch, torch.autograd.forward_ad
kept = []
for path in sys.argv[1:]:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    kept.append((owner, name, getattr(owner, name)))
    delattr(owner, name)
import rope_triton as rt
for entry in kept:
    setattr(*entry)

q, freqs = torch.randn(3, 2, 8, requires_grad=True), torch.rand(4)
def both_passes(call):
    y = call(q * 1, None, freqs, layout="thd")[0]
    return y, torch.autograd.grad(y, q, q)
for _ in range(2):
    torch.testing.assert_close(both_passes(rt.apply_rope), both_passes(rt.reference.apply_rope))
    with torch.no_grad():
        found = (call(q * 1, None, freqs, layout="thd") for call in (rt.apply_rope_, rt.apply_rope))
        torch.testing.assert_close(*found)
turn = lambda x: rt.apply_rope(x, None, freqs, layout="thd")[0]
torch.testing.assert_close(torch.func.jvp(turn, (q,), (q,))[1], turn(q))
try:
    torch.testing.assert_close(both_passes(rt.apply_rope_), both_passes(rt.apply_rope))
    print("ran")
except RuntimeError as error:
    print(error)
"""
FOR_SPEED = [
    "_C._dynamo.guards.TensorGuards",
    "_C._dynamo.guards._empty_strided_cpu",
    "_C._dynamo.guards._empty_strided_cuda",
]
FOR_SEEING_TRACERS = [
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    "_C._dispatch_tls_is_dispatch_key_included",
    "autograd.forward_ad._current_level",
]
FOR_SAFETY = [
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._current_graph_task_id",
    "_C._autograd._get_creation_meta",
]


@pytest.mark.parametrize(
    ("names", "in_place"),
    [(FOR_SPEED, "ran"), (FOR_SEEING_TRACERS, "ran"), (FOR_SAFETY, "cannot be proven safe")],
    ids=["speed", "tracers", "safety"],
)
def test_without_private_names(names, in_place, monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    assert in_place in subprocess.check_output([sys.executable, "-c", WITHOUT, *names], text=True)
