"""A compiled call writes the views that it is given, and nothing else."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import rope_triton as rt
from tests.oracle import DEVICE, assert_same_bits, frequencies, randn, tensor

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error:a compiled function rotates")]
FREQS = frequencies(8)
FP8 = torch.float8_e5m2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def in_place(q, k, v, pool, *_):
    rt.apply_rope_(q, k, FREQS, layout="thd", offset=3)
    return q[:, :1] + v


def through_views(q, k, *_):
    rt.apply_rope_(q.transpose(0, 1)[None], k[:, :1].transpose(0, 1)[None], FREQS, layout="bhsd")


def into_outputs(q, k, v, *_):
    rt.apply_rope(q * 2, v, FREQS, layout="thd", out=(q, k))


def cached(q, k, v, keys, values, q_fp8):
    slots = torch.arange(len(q), device=DEVICE) * 2 + 1
    cache = rt.KVCache(keys, values)
    rt.apply_rope_and_cache_(q, k, v, cache, slots, FREQS, slots, q_fp8=q_fp8.view(FP8))
    return keys.sum()


def shifted(q, k, v, keys, values, _):
    rt.shift_cached_keys_(rt.KVCache(keys, values), tensor([1, 5, 1]), FREQS, 2)


def old_value_is_used_later(q, k, *_):
    old = q.clone()
    rt.apply_rope_(q[1:], None, FREQS, layout="thd", offset=1)
    return q - old


STEPS = [in_place, through_views, into_outputs, cached, shifted, old_value_is_used_later]


def buffers():
    torch.manual_seed(0)
    return randn(12, 6, 8), randn(3, 2, 2, 4, 2, 8), torch.zeros(12, 2, 8, device=DEVICE).byte()


def arguments(qkv, pool, q_fp8, index):
    """Views of the same shapes at other offsets; the last time, tensors of their own."""
    if index == 3:
        return [x.clone() for x in arguments(qkv, pool, q_fp8, 0)]
    rows = slice(4 * index, 4 * index + 4)
    return [*qkv[rows].split(2, 1), *pool[index], q_fp8[rows]]


def check_views(step, compiled, order):
    for index in order:
        got, want = buffers(), buffers()
        given, twin = arguments(*got, index), arguments(*want, index)
        torch.testing.assert_close(compiled(*given), step(*twin))
        for a, b in zip((*got, *given), (*want, *twin), strict=True):
            assert_same_bits(a.contiguous(), b.contiguous())


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("compiler", "dynamic", "order"),
    [
        ("aot_eager", False, (0, 1, 2, 3)),
        ("aot_eager", True, (1, 2, 0)),
        pytest.param("eager", False, (1, 0), marks=pytest.mark.slow),
        pytest.param("inductor", False, (1, 0, 2), marks=pytest.mark.slow),
        pytest.param("inductor", False, (0, 1, 3), marks=pytest.mark.slow),
        pytest.param("inductor", True, (2, 1, 0), marks=pytest.mark.slow),
    ],
)
def test_views_at_other_offsets(step, compiler, dynamic, order, launches):
    check_views(step, torch.compile(step, fullgraph=True, dynamic=dynamic, backend=compiler), order)
    assert len(launches) == 2 * len(order)


@pytest.mark.parametrize("inference", [False, True])
def test_an_offset_is_no_new_graph(inference):
    counter = CompileCounterWithBackend("inductor")
    with torch.inference_mode(inference):
        check_views(through_views, torch.compile(through_views, backend=counter), (0, 1, 2))
    assert counter.frame_count == 1


def test_a_new_process_on_a_warm_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    program = (
        "import sys, torch; from tests.test_compiled_writes import *;"
        "check_views(through_views, torch.compile(through_views), [int(sys.argv[1])]);"
        "print(torch._dynamo.utils.counters['aot_autograd']['autograd_cache_hit'])"
    )
    command, root = [sys.executable, "-c", program], Path(__file__).parent.parent
    assert [int(subprocess.check_output([*command, index], cwd=root)) for index in "01"] == [0, 1]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program(strict):
    class Step(torch.nn.Module):
        def forward(self, q, k, v, keys, values, q_fp8):
            return through_views(q, k), cached(q, k, v, keys, values, q_fp8)

    program = torch.export.export(Step(), tuple(arguments(*buffers(), 1)), strict=strict).module()
    check_views(Step(), program, (0, 2))
    check_views(Step(), torch.compile(program, backend="aot_eager"), (0, 2))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.one_in(3)
def test_views_of_one_pool_are_not_copied(dynamic, inside, launches):
    def step(q, k, v, slots, *pools):
        cache = rt.KVCache(*(pools[0][1] if inside else pools))
        rt.apply_rope_and_cache_(q, k, v, cache, slots, FREQS, slots)

    qkv, pool, _ = buffers()
    slots, pools = torch.arange(12, device=DEVICE) % 9 - 1, [pool] if inside else pool[1]
    slots[9:] = -1
    with torch.compiler.config.patch(force_disable_caches=True):
        compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
        _, (code,) = run_and_get_code(compiled, *qkv.split(2, 1), slots, *pools)
    assert_same_bits(pool[1, 0].flatten(0, 1), qkv[1:9, 2:4].contiguous())
    assert len(launches) == 1
    assert "_fused_" not in code  # how Inductor names the kernels that it writes


@pytest.mark.parametrize("starts", [(0, 4), (None, 0, 4)])
def test_an_input_that_overlaps_a_written_one_sees_the_write(starts):
    def step(q, whole):
        before = whole * 1
        rt.apply_rope_(q, None, FREQS, layout="thd", offset=1)
        return before, whole * 1

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for start in starts:
        got, want = (
            [x[:4].clone() if start is None else x[start : start + 4], x]
            for x in (buffers()[0], buffers()[0])
        )
        if start is None:
            torch.testing.assert_close(compiled(*got), step(*want))
        else:
            with pytest.warns(UserWarning, match="runs uncompiled"):
                torch.testing.assert_close(compiled(*got), step(*want))


def test_inputs_that_are_views_with_gradients():
    def step(q, k, v):
        q, k = rt.apply_rope_(q, k, FREQS, layout="thd")
        return (q * k * v).sin().sum()

    def gradient(run, rows):
        qkv = (leaf := buffers()[0].requires_grad_()) * 1
        return torch.autograd.grad(run(*(qkv[rows, i : i + 2] for i in (0, 2, 4))), leaf)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (slice(0, 4), slice(4, 8)):
        with pytest.warns(UserWarning, match="runs uncompiled"):
            torch.testing.assert_close(gradient(compiled, rows), gradient(step, rows))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_an_input_under_an_eager_checkpoint_is_refused(compiler):
    def step(q):
        return rt.apply_rope_(q, None, FREQS, layout="thd")[0] * 1

    x, compiled = randn(3, 2, 8, grad=True), torch.compile(step, backend=compiler)
    compiled(x * 1)
    with pytest.raises(rt.UnsafeWriteError, match="activation checkpointing"):
        checkpoint(lambda x: compiled(x.tanh()).sin(), x, use_reentrant=False)


def test_a_graphs_own_tensors_are_written_under_an_eager_checkpoint():
    def step(x):
        return rt.apply_rope_(x.tanh() * 2, None, FREQS, layout="thd")[0].sin().sum()

    x = randn(3, 2, 8, grad=True)
    total = checkpoint(torch.compile(step, backend="aot_eager"), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(total, x), torch.autograd.grad(step(x), x))


def test_views_of_a_new_tensor_at_symbolic_offsets():
    def step(x):
        qkv = (x * 2).view(3, -1, 2, 8)
        rt.apply_rope_(qkv[1], qkv[2], FREQS, layout="thd", offset=1)
        return qkv

    x = randn(15, 16)
    assert_same_bits(torch.compile(step, dynamic=True)(x), step(x))


def test_a_copy_of_an_input_that_starts_partway_into_its_storage():
    with torch.compiler.config.patch(force_disable_caches=True):
        check_views(old_value_is_used_later, torch.compile(old_value_is_used_later), (2, 0))


def test_the_users_own_absolute_offsets_keep_their_meaning():
    def step(q, *_):
        rt.apply_rope_(q, None, FREQS, layout="thd", offset=1)
        return q.as_strided((8,), (1,), 4 * 48) * 1

    check_views(step, torch.compile(step, backend="aot_eager"), [1])


def test_a_symbolic_offset_counts_once():
    def step(q, k, *_):
        rt.apply_rope_(q[1:], k[1:, 1:], FREQS, layout="thd", offset=1)

    check_views(step, torch.compile(step, dynamic=True, backend="aot_eager"), (1, 2, 0))


@pytest.mark.parametrize("copy", [lambda x: x * 1.0, torch.clone], ids=["times_one", "clone"])
def test_a_returned_copy_of_a_written_input_is_a_copy(copy):
    def step(q):
        return copy(rt.apply_rope_(q, None, FREQS, layout="thd", offset=1)[0])

    want = step((q := randn(4, 2, 8)).clone())
    got = torch.compile(step, fullgraph=True)(q)
    assert_same_bits(q, want)
    q.zero_()
    assert_same_bits(got, want)


def test_a_parameter_that_comes_to_overlap_a_written_input_sees_the_write():
    def step(q, whole):
        rt.apply_rope_(q, None, FREQS, layout="thd", offset=1)
        return whole * 1

    compiled = torch.compile(step, backend="aot_eager")
    got, want = ([x[:4], torch.nn.Parameter(x, False)] for x in (buffers()[0], buffers()[0]))
    compiled(got[0].clone(), got[1])
    with pytest.warns(UserWarning, match="runs uncompiled"):
        torch.testing.assert_close(compiled(*got), step(*want))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_gradients_of_a_norm_on_written_inputs(is_frozen):
    def step(q, k, weight):
        q, k = rt.apply_rope_(q, k, FREQS, layout="thd", norm=rt.QKNorm(weight, weight))
        return (q * k).sum()

    x, weight = randn(4, 2, 8, grad=not is_frozen), randn(8, grad=True)
    got, want = (
        torch.autograd.grad(run(x * 1, x.cos(), weight), [weight, x][: 2 - is_frozen])
        for run in (torch.compile(step, fullgraph=True), step)
    )
    torch.testing.assert_close(got, want)
