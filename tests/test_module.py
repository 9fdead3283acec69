"""`Rope`: its frequencies survive whatever is done to a model."""

import copy
import io
import weakref

import pytest
import torch

import rope_triton as rt
from tests.oracle import (
    DEVICE,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randint,
    randn,
    rotate,
)


def pickled(rope):
    torch.save(rope, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def built_in(context, build):
    with context:
        return build()


def loaded_on_meta(build, assign):
    rope = built_in(torch.device("meta"), build)
    if not assign:
        rope.to_empty(device=DEVICE)
    rope.load_state_dict(build().state_dict(), assign=assign)
    return rope


TREATMENTS = {
    "bfloat16": lambda build: build().to(torch.bfloat16),
    "half_parent": lambda build: torch.nn.Sequential(build()).half()[0],
    "double": lambda build: build().double(),
    "deepcopy": lambda build: copy.deepcopy(build()),
    "pickle": lambda build: pickled(build()),
    "autocast": lambda build: built_in(torch.autocast("cpu", torch.bfloat16), build),
    "to_empty": lambda build: built_in(torch.device("meta"), build).to_empty(device=DEVICE),
    "meta_load": lambda build: loaded_on_meta(build, False),
    "meta_assign": lambda build: loaded_on_meta(build, True),
}


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("treat", TREATMENTS.values(), ids=TREATMENTS)
def test_frequencies_survive(treat, learnable):
    rope = treat(lambda: rt.Rope(128, learnable=learnable)).to(DEVICE)
    assert_same_bits(rope.frequencies(), frequencies(128))
    q = torch.eye(128, device=DEVICE)[None, 1:2]
    assert rope(q, layout="thd", offset=8191)[0][0, 0, 1].item() == pytest.approx(0.824, abs=5e-4)


@pytest.mark.parametrize("remake", [lambda rope: rope, copy.deepcopy, pickled])
@pytest.mark.parametrize("length", [2, 3])
def test_trains_after_being_made_and_used_in_inference_mode(remake, length):
    q = randn(length, 1, 8, grad=True)
    with torch.inference_mode():
        rope = remake(rt.Rope(8, scaling=rt.scaling.DynamicNTK(2.0, 2)))
        rope(q, layout="thd")
    rope(q, layout="thd")[0].square().sum().backward()
    torch.testing.assert_close(q.grad, 2 * q.detach())


def test_passes_its_settings_on(launches):
    scaling = rt.scaling.YaRN(4.0, 64)
    rope = rt.Rope(
        24, rotary_dim=8, rotary_start=4, pairing="interleaved", scaling=scaling, axes=[0, 1, 1, 0]
    )
    qkv, positions = randn(5, 4, 24), randint(0, 99, 2, 5)
    angle = (positions[[0, 1, 1, 0]].T * rope.frequencies().to(DEVICE).double())[:, None]
    want = rotate(qkv[:, :3], angle, pairing="interleaved", start=4, scale=scaling.scale)
    q, k, v = rope.apply_qkv(qkv, positions, layout="thd", num_kv_heads=1)
    assert_rounded(torch.cat((q, k), 1), want)
    assert v.data_ptr() == qkv[:, 3:].data_ptr()
    rope(qkv[:, :2], qkv[:, 2:3], positions, layout="thd", inplace=True)
    assert_rounded(qkv[:, :3], want)
    assert len(launches) == 2


def test_state():
    assert not rt.Rope(8).state_dict()
    rope, other = rt.Rope(8, learnable=True).to(DEVICE), rt.Rope(8, learnable=True).to(DEVICE)
    rope(randn(3, 1, 8), layout="thd")[0].sum().backward()
    torch.optim.SGD(rope.parameters(), 0.1).step()
    other.bfloat16().load_state_dict(rope.bfloat16().state_dict())
    assert rope.freqs.grad.dtype == torch.float32
    assert_same_bits(other.frequencies(), rope.frequencies())
    assert not torch.equal(other.frequencies(), frequencies(8))


def test_given_frequencies_for_each_head():
    freqs, q = randn(2, 3), randn(4, 2, 8)
    rope = rt.Rope(8, frequencies=freqs)
    assert rope.rotary_dim == 6
    assert_rounded(rope(q, layout="thd")[0], rotate(q, counted(4, freqs)))


def test_hooks_run():
    rope, seen = rt.Rope(8), []
    rope.register_forward_hook(lambda _module, _args, result: seen.append(result))
    assert rope(randn(1, 1, 8), layout="thd") is seen[0]


def test_meta_tensors_give_shapes():
    q = torch.empty(2, 3, 4, 8, device="meta")
    assert rt.Rope(8)(q, q, layout="bshd")[1].shape == q.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 7}, "rotary_dim must be even"),
        ({"head_dim": 10**12}, "at most 2048"),
        ({"rotary_dim": 16}, "fit in head_dim=8"),
        ({"base": 0}, "base must be greater than 1, got 0"),
        ({"pairing": "neox"}, "pairing must be one of"),
        ({"scaling": {"factor": 2}}, "scaling must be a"),
        ({"axes": [0]}, "axes must have one entry"),
        ({"frequencies": torch.ones(4).bfloat16()}, "frequencies must be an fp32"),
        ({"frequencies": torch.tensor([1, torch.nan])}, "frequencies must be finite"),
        ({"learnable": True, "scaling": rt.scaling.DynamicNTK(2, 8)}, "learnable=True needs"),
    ],
)
def test_bad_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rt.Rope(**{"head_dim": 8, **options})


def test_wrong_head_size():
    with pytest.raises(ValueError, match=r"heads of size 8, got .* \[1, 1, 16\]"):
        rt.Rope(8)(randn(1, 1, 16), layout="thd")


def test_long_frequencies_are_evicted_only_once_the_device_is_idle(monkeypatch):
    """On a stand-in for a GPU, where another stream or a graph may be reading them."""
    cache, gpu, events = (
        rt.Rope(8, scaling=rt.scaling.DynamicNTK(2, 4))._cache,
        torch.device("cuda", 0),
        [],
    )
    to, capturing = torch.Tensor.to, [False]

    def upload(x, device, *args, **kwargs):
        assert not kwargs.get("non_blocking")
        return x.clone() if device == gpu else to(x, device, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", upload)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: events.append("synchronize"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    for length in range(5, 300):
        weakref.finalize(cache.get(gpu, length), events.append, length).atexit = False
        capturing[0] = length == 6
        cache.get(gpu, length)
        capturing[0] = False
    assert events[:3] == ["synchronize", 5, 7]
    assert 6 not in events
    assert len(cache._ready) <= 65
