"""The compiled launch path and the tuner, on a recording driver. Needs TRITON_INTERPRET=0."""

import concurrent.futures
import itertools
import json
import multiprocessing
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import _allocation

import rope_triton as rt
from bench.recording_driver import TARGETS, forget_everything, opcodes, recording, stack_bytes
from rope_triton._core import modes
from rope_triton._launch import plans, runtime, tile_store, tiles
from rope_triton.cli import main, tune

pytestmark = pytest.mark.skipif(runtime.INTERPRETED, reason="needs TRITON_INTERPRET=0")
TILES = sorted({tile for bucket in tiles.BUCKETS for tile in bucket.tiles})
MEDIUM = tiles.BUCKETS[2]
ROPE = rt.Rope(128)


@pytest.fixture(autouse=True)
def kernels_on_the_cpu(monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "triton")


@pytest.fixture
def gpu():
    with recording("sm_90") as recorder:
        yield recorder


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_TRITON_AUTOTUNE", "1")
    monkeypatch.setenv("ROPE_TRITON_CACHE_DIR", str(tmp_path / "tiles"))
    return tmp_path / "tiles"


def heads(*tokens, counts=(32, 8), dim=128, dtype=torch.bfloat16):
    return [torch.empty(*tokens, count, dim, dtype=dtype) for count in counts]


def store_widths(kernel):
    if "amdgcn" in kernel.asm:
        return set(re.findall(r"(?:global|buffer)_store_(\w+)", kernel.asm["amdgcn"]))
    return set(re.findall(r"st\.global\S*?((?:\.v\d)?\.b\d+)", kernel.asm["ptx"]))


def serve(dtype=torch.bfloat16, tokens=64, **options):
    cache = rt.KVCache(*heads(4, 16, counts=(8, 8), dtype=dtype))
    if dtype.itemsize == 1:
        cache = cache._replace(k_scale=torch.ones(8), v_scale=torch.ones(1))
    slots, norm = torch.arange(tokens), rt.QKNorm(*torch.ones(2, 128))
    ROPE.apply_and_cache_(
        *heads(tokens, counts=(32, 8, 8)), cache, slots, slots, norm=norm, **options
    )


@pytest.mark.versions
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.one_in(5)
def test_every_tile_compiles_without_spills(target, tile, use_tile):
    with recording(target) as gpu:
        use_tile(tile)
        ROPE(*heads(2, 64), layout="bshd", inplace=True)
        serve(torch.bfloat16 if target == "sm_80" else torch.float8_e5m2)
        assert len(gpu.launches) == 2
        assert [stack_bytes(kernel) for kernel in gpu.kernels] == [0, 0]
        if tile.threads > 32:
            assert store_widths(gpu.kernels[0]) <= {".v4.b32", ".v2.b64", "dwordx4"}
            assert gpu.kernels[0].metadata.shared == 0


def fp8_spills_on_sm_80():
    with recording("sm_80") as gpu:
        for tokens in (1, 256, 2048):
            serve(torch.float8_e5m2, tokens)
        return [stack_bytes(kernel) for kernel in gpu.kernels]


def test_fp8_compiles_without_spills_on_sm_80():
    # Triton 3.6 keeps the fp8 conversions of the first target that a process compiles them for.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(fp8_spills_on_sm_80).result() == [0, 0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.one_in(3)
def test_backward_compiles_without_spills(target):
    with recording(target) as gpu:
        q, k = (x.requires_grad_() for x in heads(64))
        norm = rt.QKNorm(*torch.ones(2, 128, requires_grad=True))
        outputs = rt.Rope(128, learnable=True)(q, k, layout="thd", norm=norm)
        torch.autograd.backward(outputs, heads(64))
        assert [stack_bytes(kernel) for kernel in gpu.kernels] == [0, 0]


@pytest.mark.parametrize(
    ("dim", "width", "start", "pairing"),
    [
        (64, 64, 0, "interleaved"),
        (80, 32, 0, "half"),
        (96, 96, 0, "half"),
        (192, 64, 128, "interleaved_to_half"),
        (256, 64, 0, "half"),
        (512, 512, 0, "half"),
    ],
)
def test_other_head_sizes_keep_wide_stores(gpu, dim, width, start, pairing):
    rope = rt.Rope(dim, rotary_dim=width, rotary_start=start, pairing=pairing)
    rope(*heads(1024, counts=(7, 1), dim=dim), layout="thd")
    assert stack_bytes(gpu.kernels[0]) == 0
    assert store_widths(gpu.kernels[0]) <= {".v4.b32", ".v2.b64"}


def test_lengths_and_batches_share_a_few_kernels(gpu, tuning):
    for batch, length in itertools.product(range(1, 9), range(1, 301)):
        q, k = (torch.empty(batch, n, length, 128, dtype=torch.bfloat16) for n in (32, 8))
        ROPE(
            q, k, torch.arange(length).expand(batch, -1), layout="bhsd", inplace=True, offset=length
        )
    tuned = sum(len(bucket.tiles) for bucket in tiles.BUCKETS if len(bucket.tiles) > 1)
    assert gpu.timed == tuned
    assert len(gpu.kernels) <= 9


def test_each_launch_gets_its_own_pointers_offset_and_stream(gpu):
    for stream, offset in [(0, 1), (11, 16), (12, 2**31), (0, -5)]:
        gpu.stream, (q, k) = stream, heads(1)
        ROPE(q, k, layout="thd", inplace=True, offset=offset)
        launch = gpu.launches[-1]
        assert launch.stream == stream
        assert {q.data_ptr(), k.data_ptr(), offset} <= set(launch.args)
        assert launch.grid == (32, 1, 1)  # one token still spreads over programs
    assert len(gpu.kernels) == 1


def test_a_misaligned_pointer_gets_its_own_kernel(gpu):
    storage = torch.empty(4096 + 8, dtype=torch.bfloat16)
    for start in (0, 0, 0, 1, 1, 8):
        ROPE(storage[start : start + 4096].view(1, 32, 128), layout="thd", inplace=True)
    functions = [launch.function for launch in gpu.launches]
    assert [function is functions[0] for function in functions] == [
        True,
        True,
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_launch_hook_is_honoured(gpu, hook, monkeypatch):
    ROPE(*heads(1), layout="thd")
    received = []
    monkeypatch.setattr(gpu.kernels[0], "_run", lambda *args: received.extend(args[7:9]))
    monkeypatch.setattr(triton.knobs.runtime, hook, print)
    ROPE(*heads(1), layout="thd")
    assert print in received


@pytest.mark.versions
@pytest.mark.parametrize(
    ("knobs", "name", "value"),
    [
        (triton.knobs.runtime, "debug", True),
        (triton.knobs.compilation, "instrumentation_mode", "on"),
    ],
)
def test_debugging_and_instrumentation_reach_the_kernel(gpu, knobs, name, value, monkeypatch):
    ROPE(*heads(1), layout="thd")
    with monkeypatch.context() as patch:
        patch.setattr(knobs, name, value)
        ROPE(*heads(1), layout="thd")
    ROPE(*heads(1), layout="thd")
    usual, special = gpu.kernels
    assert getattr(special.metadata, name) == value != getattr(usual.metadata, name)
    assert [x.function for x in gpu.launches] == [usual.function, special.function, usual.function]


@pytest.mark.versions
@pytest.mark.parametrize("kind", [CudaLauncher, HIPLauncher])
@pytest.mark.parametrize("scratch", [0, 64])
def test_the_bare_launcher_gets_what_tritons_would_pass_it(kind, scratch, monkeypatch):
    class Launcher(kind):
        def __init__(self):
            self.launch = lambda *args: received.append(args)
            self.num_ctas, self.profile_scratch_size, self.launch_pdl = 1, scratch, True

        def __getattr__(self, name):
            return object.__getattribute__(self, name) if name.startswith("__") else 0

    received, launcher, given = [], Launcher(), (1234, (4, 1, 0), None, None, None)
    allocator = SimpleNamespace(get=lambda: lambda *_: [])
    monkeypatch.setattr(_allocation, "_profile_allocator", allocator)
    monkeypatch.setattr(_allocation, "has_profile_allocator", lambda: True, raising=False)
    with recording("sm_90"):
        run, before, after, takes_tuple = runtime.bare_launcher(launcher, given)
        launcher(9, 1, 1, 77, *given, 5, 6.0)
        run(*before, 9, 1, 1, 77, *after, *([(5, 6.0)] if takes_tuple else (5, 6.0)))
    assert run is (launcher if scratch else launcher.launch)
    assert received[0] == received[1]


@pytest.mark.parametrize("kind", ["tables", "cache", "fp8"])
def test_the_tuner_times_the_call_that_will_run(gpu, tuning, kind):
    ROPE(*heads(256), layout="thd", inplace=True)
    gpu.launches.clear()
    if kind == "tables":
        tables = rt.CosSin(*torch.empty(2, 9, 64))
        rt.apply_rope_(*heads(256), tables, torch.zeros(256, dtype=torch.int32), layout="thd")
    else:
        serve(torch.float8_e5m2 if kind == "fp8" else torch.bfloat16, 256)
    *timed, real = gpu.launches
    assert len(timed) == len(MEDIUM.tiles)
    assert real.function is timed[0].function


def test_a_new_length_makes_no_plan(gpu):
    def call(batch, length, rows):
        qkv = torch.empty(batch, 6, length, 16, dtype=torch.bfloat16)
        tables, positions = rt.CosSin(*torch.empty(2, rows, 8)), torch.empty(batch, length).long()
        rt.apply_rope_(qkv[:, :4], qkv[:, 4:5], tables, positions, layout="bhsd")
        sum(
            rt.apply_rope_qkv(
                qkv.requires_grad_(), tables, positions, layout="bhsd", num_kv_heads=1
            )[1:]
        ).sum().backward()
        return sum(map(len, plans.known.values()))

    counts = [
        call(batch, length, batch + length) for length in range(1, 200) for batch in (1, 2, 5)
    ]
    assert counts[9] == counts[-1] < 12


@pytest.mark.versions
@pytest.mark.parametrize("tile", [TILES[0], TILES[-1]], ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.one_in(3)
def test_no_fp64_forward_or_backward(gpu, tile, dtype, use_tile):
    use_tile(tile)
    positions = torch.zeros(64, dtype=dtype)
    outputs = rt.Rope(128, learnable=True)(*heads(64), positions, layout="thd")
    torch.autograd.backward(outputs, heads(64))
    assert len(gpu.kernels) == 2
    for kernel in gpu.kernels:
        assert not [name for name in opcodes(kernel) if re.match(r"D[AFMS]|.*F64", name)]


@pytest.mark.versions
def test_a_barrier_parts_the_loads_from_the_stores_in_place(gpu):
    """Else one warp could store what another has yet to load, as with "interleaved_to_half"."""
    rt.Rope(128, pairing="interleaved_to_half")(*heads(4096), layout="thd", inplace=True)
    steps = re.findall(r"(ld\.global|st\.global|bar\.sync|barrier)", gpu.kernels[0].asm["ptx"])
    last_load, first_store = len(steps) - steps[::-1].index("ld.global"), steps.index("st.global")
    assert steps[last_load:first_store]
    assert gpu.kernels[0].metadata.num_warps >= 4


@pytest.mark.parametrize(
    ("counts", "dim", "norm"),
    [
        ((32, 8), 256, {"center": True, "bias": True}),
        ((32, 32), 64, {}),
        ((32, 8), 64, {"after": True, "rows": True}),
        ((40, 40), 128, {"over": "token", "rows": True}),
        pytest.param(
            (64, 8), 128, {"over": "token", "center": True, "bias": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_each_norm_trains_with_wide_stores_and_no_spills(gpu, counts, dim, norm):
    norm = dict(norm)
    has_rows, has_bias = norm.pop("rows", False), norm.pop("bias", False)
    weights = [torch.ones(dim * (n if has_rows else 1)).bfloat16().requires_grad_() for n in counts]
    norm = rt.QKNorm(*weights, 1e-6, 0.0, *(weights if has_bias else ()), **norm)
    q, k = (x.requires_grad_() for x in heads(4096, counts=counts, dim=dim))
    outputs = rt.Rope(dim)(q, k, layout="thd", norm=norm)
    torch.autograd.backward(outputs, heads(4096, counts=counts, dim=dim))
    assert [stack_bytes(kernel) for kernel in gpu.kernels] == [0, 0]
    assert store_widths(gpu.kernels[0]) <= {".v4.b32", ".v2.b64"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_latent_cache_gets_wide_stores(gpu, dtype):
    cache, slots = (
        rt.KVCache(*heads(64, counts=(1,), dim=576, dtype=dtype), None),
        torch.arange(4096),
    )
    rope = rt.Rope(576, rotary_start=512, pairing="interleaved")
    rope.apply_and_cache_(
        *heads(4096, counts=(16, 1), dim=576), None, cache, slots, slots, write_k=False
    )
    assert stack_bytes(gpu.kernels[0]) == 0
    assert store_widths(gpu.kernels[0]) <= {".v4.b32", ".v2.b64"}


@pytest.mark.versions
def test_amds_fp8_compiles_for_mi300_and_is_refused_elsewhere():
    with recording("gfx942") as gpu:
        serve(torch.float8_e4m3fnuz, 1)
        serve(torch.float8_e5m2fnuz, 1)
        assert len(gpu.launches) == 2
    with recording("sm_90"), pytest.raises(TypeError, match="float8_e4m3fnuz, which"):
        serve(torch.float8_e4m3fnuz, 1)


def test_tuning_uses_scratch_memory_and_is_remembered(gpu, tuning, launches):
    gpu.times, (q, k) = iter([1.0, 0.5, 0.9]), heads(256)
    random_state = torch.get_rng_state()
    ROPE(q, k, layout="thd", inplace=True)
    assert [q.data_ptr() in launch.args for launch in gpu.launches] == [False] * 3 + [True]
    assert launches[-1].threads == MEDIUM.tiles[1].threads
    assert torch.equal(torch.get_rng_state(), random_state)
    forget_everything()
    ROPE(*heads(300), layout="thd", inplace=True)
    assert gpu.timed == 3
    assert gpu.launches[-1].function is gpu.launches[1].function


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\xfe{", b"[1]", b'{"tile": {"heads": 999, "threads": 7}}']
)
def test_a_damaged_file_is_tuned_again(gpu, tuning, damage):
    for _ in range(2):
        ROPE(*heads(256), layout="thd")
        (file,) = tuning.iterdir()
        file.write_bytes(damage)
        forget_everything()
    assert gpu.timed == 2 * len(MEDIUM.tiles)


def test_an_unwritable_folder_does_no_harm(gpu, tuning):
    tuning.write_text("a file where the folder should be")
    for tokens in (256, 257):
        ROPE(*heads(tokens), layout="thd")
    assert gpu.timed == len(MEDIUM.tiles)


def test_concurrent_writers_leave_one_whole_file(tuning):
    def write_and_read(tile):
        tile_store.write("key", tile)
        return tile_store.read("key", TILES)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert None not in list(pool.map(write_and_read, TILES * 20))
    assert len(list(tuning.iterdir())) == 1


def test_threads_tune_once_and_launch_their_own_data(gpu, tuning):
    inputs = [heads(256 + i) for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda qk: ROPE(*qk, layout="thd", inplace=True), inputs))
    assert gpu.timed == len(MEDIUM.tiles)
    for q, k in inputs:
        assert sum({q.data_ptr(), k.data_ptr()} <= set(x.args) for x in gpu.launches) == 1


def test_no_tuning_when_off_or_during_capture(gpu, tuning, monkeypatch):
    q, k = heads(256)
    with monkeypatch.context() as patch:
        patch.setattr(modes, "is_capturing", lambda _: True)
        for _ in range(3):
            ROPE(q, k, layout="thd")
    with monkeypatch.context() as patch:
        patch.setenv("ROPE_TRITON_AUTOTUNE", "0")
        ROPE(*heads(300), layout="thd", inplace=True)
    assert gpu.timed == 0
    ROPE(q, k, layout="thd")
    assert gpu.timed == len(MEDIUM.tiles)


def test_a_kernel_failure_raises(gpu, monkeypatch):
    monkeypatch.setattr(gpu.utils, "load_binary", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ROPE(*heads(1), layout="thd")


def test_a_gpu_without_the_fp8_format_says_so():
    with (
        recording("sm_80") as gpu,
        pytest.raises(TypeError, match=r"cache.k is torch.float8_e4m3fn, which .*cuda 80"),
    ):
        serve(torch.float8_e4m3fn)
    assert not gpu.launches


@pytest.mark.parametrize(("target", "used"), [("sm_80", False), ("sm_90", True)])
def test_dependent_launch_is_opt_in(target, used):
    with recording(target) as gpu:
        serve(tokens=1)
        serve(tokens=1, pdl=True)
        first, last = gpu.kernels[0], gpu.kernels[-1]
    assert "griddepcontrol" not in first.asm["ptx"]
    assert ("griddepcontrol.wait" in last.asm["ptx"]) == last.metadata.launch_pdl == used


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command would use the real GPU")
@pytest.mark.parametrize(
    "calls", [tune.CALLS[-1:], pytest.param(tune.CALLS, marks=pytest.mark.slow)], ids=len
)
def test_the_tune_command_leaves_nothing_to_tune(gpu, tuning, tmp_path, capsys, monkeypatch, calls):
    monkeypatch.setattr(tune, "CALLS", calls)
    config = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["tune", str(tmp_path), "--tensor-parallel", "2"]) == 0
    assert f"/{2 * len(calls) * len(tune.TYPICAL_ELEMENTS)}]" in capsys.readouterr().out
    timed = gpu.timed
    forget_everything()
    for tokens in (1, 700, 40_000):
        cache, slots = rt.KVCache(*heads(2, 16, counts=(2, 2))), torch.arange(tokens)
        ROPE.apply_and_cache_(*heads(tokens, counts=(2, 2, 2)), cache, slots, slots)
    assert gpu.timed == timed > 0
