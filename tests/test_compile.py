"""`torch.compile`, `torch.export` and the ops behind them."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import rope_triton as rt
from tests.oracle import DEVICE, assert_same_bits, frequencies, randint, randn, tensor


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    # Inductor's caches do not notice a change to an op's Python code.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class Layer(torch.nn.Module):
    def __init__(self, kind, normed=False, **options):
        super().__init__()
        self.kind, self.rope = kind, rt.Rope(8, **options)
        self.q, self.kv = torch.nn.Linear(8, 24, bias=False), torch.nn.Linear(8, 8, bias=False)
        self.weights = torch.nn.ParameterList(torch.randn(8) for _ in range(2 * normed))

    def forward(self, x, positions=None, offset=0):
        q, k = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.kv))
        options = {"layout": "bhsd", "offset": offset}
        options["norm"] = rt.QKNorm(*self.weights) if len(self.weights) else None
        if self.kind == "packed":
            q, k, v = self.rope.apply_qkv(q, positions, num_kv_heads=1, **options)
            return q @ k.mT @ v
        q, k = self.rope(q, k, positions, inplace=self.kind == "in_place", **options)
        return q @ k.mT


def with_gradients(layer, run, *inputs):
    result = run(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), [*layer.parameters()], allow_unused=True)


@pytest.mark.parametrize("kind", ["new", "in_place", "packed"])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.one_in(2)
def test_dynamic_shapes_compile_once(kind, learned, launches):
    layer = Layer(kind, learned, learnable=learned, scaling=rt.scaling.YaRN(2.0, 8)).to(DEVICE)
    counter = CompileCounterWithBackend("inductor" if learned else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for batch, length, offset in [(2, 5, 3), (4, 7, 11)]:
        inputs = randn(batch, length, 8), None, offset
        want = with_gradients(layer, layer, *inputs)
        launches.clear()
        torch.testing.assert_close(
            with_gradients(layer, compiled, *inputs), want, atol=1e-4, rtol=1e-4
        )
        assert len(launches) == 2
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


def test_learned_inputs_and_axes_on_either_backend(backend):
    layer = Layer("packed", True, learnable=True, axes=[0, 1, 1, 0]).to(DEVICE)
    inputs = randn(2, 3, 8), randn(2, 2, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        with_gradients(layer, compiled, *inputs), with_gradients(layer, layer, *inputs)
    )


def test_in_place_inside_a_compiled_checkpoint():
    layer, x = Layer("in_place").to(DEVICE), randn(2, 3, 8)
    compiled = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(with_gradients(layer, compiled, x), with_gradients(layer, layer, x))


@pytest.mark.parametrize(
    "scaling", [rt.scaling.DynamicNTK(2.0, 4), rt.scaling.LongRoPE([1] * 4, [2] * 4, 4)]
)
def test_length_dependent_scalings(scaling):
    layer = Layer("new", scaling=scaling).to(DEVICE)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for length in (3, 5, 6, 7):
        x = randn(2, length, 8)
        torch.testing.assert_close(compiled(x), layer(x))
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]  # one graph up to the original length, and one past it


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_place_adds_no_copy(grad, dynamic):
    layer, x = Layer("in_place").to(DEVICE), randn(2, 5, 8)

    def rotated(x):
        q, k = (project(x).unflatten(-1, (-1, 8)) for project in (layer.q, layer.kv))
        return layer.rope(q, k, layout="bshd", inplace=True)

    with torch.set_grad_enabled(grad):
        got, code = run_and_get_code(torch.compile(rotated, fullgraph=True, dynamic=dynamic), x)
        torch.testing.assert_close(got, rotated(x))
    assert "ops.rope_triton." in code[0]
    assert "_fused_" not in code[0]  # how inductor names the kernels that it writes


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("one_buffer", [False, True])
@pytest.mark.one_in(3)
def test_cache_calls_clone_nothing(dynamic, one_buffer, launches):
    rope, weight = rt.Rope(8).to(DEVICE), randn(8, 48)

    def step(x, slots, *stores):
        cache = rt.KVCache(*(stores[0].transpose(1, 2).chunk(2, -1) if one_buffer else stores))
        q, k, v = (x @ weight).view(-1, 6, 8).split([2, 2, 2], 1)
        rope.apply_and_cache_(q, k, v, cache, slots, slots)
        rt.shift_cached_keys_(cache, slots[:1], rope.frequencies(), 3)
        return q

    x, slots = randn(3, 8), tensor([4, 1, 17])
    stores = [randn(5, 2, 4, 16)] if one_buffer else [randn(5, 4, 2, 8) for _ in "kv"]
    expected = [store.clone() for store in stores]
    want = step(x, slots, *expected)
    launches.clear()
    got, code = run_and_get_code(
        torch.compile(step, fullgraph=True, dynamic=dynamic), x, slots, *stores
    )
    torch.testing.assert_close((got, stores), (want, expected))
    assert len(launches) == 2
    assert "_fused_" not in code[0]


@pytest.mark.parametrize("kind", ["new", "in_place", "packed"])
@pytest.mark.parametrize("strict", [False, True])
def test_export(kind, strict, launches):
    layer, length = Layer(kind).to(DEVICE), torch.export.Dim("length")
    inputs = randn(2, 5, 8), randint(0, 99, 5)
    program = torch.export.export(
        layer, inputs, dynamic_shapes=({1: length}, {0: length}), strict=strict
    )
    inputs = randn(2, 9, 8), randint(0, 99, 9)
    exported = program.module()
    got = with_gradients(exported, exported, *inputs)
    assert len(launches) == 2
    torch.testing.assert_close(got, with_gradients(layer, layer, *inputs))


def test_a_program_exported_without_gradients_still_gets_them(launches):
    layer, x = Layer("in_place").to(DEVICE), randn(2, 5, 8)
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
    got = with_gradients(exported, exported, x)
    assert len(launches) == 2
    torch.testing.assert_close(got, with_gradients(layer, layer, x))


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rope_triton":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["plain", "learned", "packed", "cache"])
@pytest.mark.one_in(3)
def test_opcheck(kind):
    q, k = randn(3, 4, 8, grad=kind != "cache"), randn(3, 1, 8, grad=kind != "cache")
    freqs, weight = frequencies(6).requires_grad_(kind == "learned"), randn(8, grad=True)
    with OpRecorder() as recorder:
        if kind == "cache":
            cache = rt.KVCache(randn(2, 2, 1, 8), randn(2, 2, 1, 8))
            outputs = ()
            rt.apply_rope_and_cache_(q, k, k + 1, cache, tensor([0, 3]), freqs, tensor([1, 2, 3]))
        elif kind == "packed":
            outputs = rt.apply_rope_qkv(q, freqs, layout="thd", num_kv_heads=1)
        else:
            norm = rt.QKNorm(weight, weight * 2) if kind == "learned" else None
            outputs = rt.apply_rope(q, k, freqs, layout="thd", norm=norm)
        if outputs:
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    assert len(recorder.calls) == 1 + bool(outputs)
    for op, args in recorder.calls:
        differentiable = op is torch.ops.rope_triton.rotate.default
        args = tree_map_only(
            torch.Tensor,
            lambda x, keep=differentiable: x.detach().requires_grad_(x.requires_grad and keep),
            args,
        )
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["new", "in_place", "packed"])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.one_in(2)
def test_compiled_autograd_after_an_eager_forward(kind, normed, launches):
    layer, x = Layer(kind, normed).to(DEVICE), randn(2, 3, 8)
    total = layer(x).sin().sum()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        total.backward()
    assert len(launches) == 2
    torch.testing.assert_close(
        [p.grad for p in layer.parameters()], with_gradients(layer, layer, x)[1]
    )


def test_a_frozen_input_gains_a_gradient_from_learned_frequencies():
    def step(q, k, freqs):
        q, k = rt.apply_rope_(q * 2, k * 2, freqs, layout="thd")
        return sum(x.sin().sum() * (3 if x.requires_grad else 1) for x in (q, k))

    inputs = randn(3, 2, 8), randn(3, 1, 8), frequencies(8).requires_grad_()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    got, want = (torch.autograd.grad(run(*inputs), inputs[2]) for run in (compiled, step))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("call", [rt.apply_rope, rt.apply_rope_])
def test_a_trace_after_eager_calls_holds_the_rotation(call, pre_dispatch):
    def step(q, freqs):
        return call(q * 2, None, freqs, layout="thd")[0]

    q, freqs = randn(3, 2, 8), frequencies(8)
    for _ in range(3):
        want = step(q, freqs)
    assert_same_bits(make_fx(step, pre_dispatch=pre_dispatch)(q + 1, freqs)(q, freqs), want)
