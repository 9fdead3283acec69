"""DTensor and FSDP2, in two gloo processes on loopback."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import rope_triton as rt
from rope_triton._core import layouts

RANKS = 2


def spread(x, mesh, placement):
    return distribute_tensor(x.detach(), mesh, [placement], src_data_rank=None).requires_grad_(
        x.requires_grad
    )


def variants(layout):
    """Arguments for three sequences of five tokens, or fifteen packed ones: no even shards."""
    freqs, tokens = rt.Rope(8).frequencies(), (15,) if layout == "thd" else (3, 5)
    positions = torch.randint(0, 50, tokens)
    yield {"freqs": freqs, "offset": 7}
    yield {"freqs": freqs, "positions": positions}
    yield {
        "freqs": freqs,
        "positions": torch.randint(0, 50, (3, 1, tokens[-1])),
        "axes": [0, 1, 2, 2],
    }
    yield {"freqs": torch.randn(2, 4)}
    yield {"freqs": rt.CosSin(*torch.randn(2, 50, 4))}
    yield {"freqs": rt.CosSin(*torch.randn(2, *(1, *tokens)[-2:], 4))}
    packing = {"cu_seqlens": torch.tensor([0, 2, 11, 14])} if layout == "thd" else {}
    yield {"freqs": freqs, "offset": torch.tensor([4, 0, 9]), **packing}


def activations(layout, grad=False):
    shape = (1, 15) if layout == "thd" else (3, 5)
    tensors = (layouts.from_bshd(torch.randn(*shape, heads, 8), layout) for heads in (6, 2))
    return [x.contiguous().requires_grad_(grad) for x in tensors]


def check_sharded_results(mesh):
    for layout in ("bhsd", "thd"):
        for dim, options in itertools.product(range(len(layout) - 1), variants(layout)):
            whole = activations(layout)
            want = rt.reference.apply_rope(*whole, layout=layout, **options)
            shards = [spread(x, mesh, Shard(dim)) for x in whole]
            with CommDebugMode() as communication:
                results = [
                    call(*shards, layout=layout, **options)
                    for call in (rt.apply_rope, rt.apply_rope_)
                ]
            assert communication.get_total_counts() == 0
            for got in results:
                assert got[0].placements == (Shard(dim),)
                torch.testing.assert_close([x.full_tensor() for x in got], want)


def check_sharded_gradients(mesh):
    for placements in [(Shard(0),) * 2, (Shard(2),) * 2, (Shard(1), Replicate())]:
        q, k = activations("bhsd", grad=True)
        learned = [torch.randn(shape, requires_grad=True) for shape in ((4,), (3, 5), (8,), (8,))]
        results = []
        for inputs in (
            [q, k],
            [spread(x, mesh, p) for x, p in zip((q, k), placements, strict=True)],
        ):
            outputs = rt.apply_rope(
                *inputs, *learned[:2], layout="bhsd", norm=rt.QKNorm(*learned[2:])
            )
            total = sum(gathered(y).sin().sum() for y in outputs)
            results.append(
                [gathered(grad) for grad in torch.autograd.grad(total, inputs + learned)]
            )
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def check_every_form_of_norm(mesh):
    cases = [(Shard(1), "head"), (Shard(0), "token"), (Shard(2), "token")]
    for placement, over in cases:
        q, k = activations("bhsd", grad=True)
        shapes = (6, 8), (16,), (48,), (8,), (3, 5), (1, 5, 2, 8), (1, 5, 2, 8)
        *parameters, gain, cos, sin = learned = [torch.randn(x, requires_grad=True) for x in shapes]
        norm = rt.QKNorm(*parameters[:2], 1e-3, 0.0, *parameters[2:], center=True, over=over)
        options = {
            "freqs": rt.CosSin(cos, sin, True),
            "layout": "bhsd",
            "norm": norm,
            "q_gain": gain,
        }
        results = []
        for inputs in ([q, k], [spread(x, mesh, placement) for x in (q, k)]):
            outputs = [gathered(y) for y in rt.apply_rope(*inputs, **options)]
            grads = torch.autograd.grad(sum(y.sin().sum() for y in outputs), inputs + learned)
            results.append([*outputs, *map(gathered, grads)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            out = [spread(torch.empty_like(x), mesh, placement) for x in (q, k)]
            rt.apply_rope(*inputs, **options, out=out)
        torch.testing.assert_close([*map(gathered, out)], results[0][:2])
    with pytest.raises(ValueError, match="sharded over its heads with norm"):
        rt.apply_rope(*(spread(x, mesh, Shard(1)) for x in (q, k)), **options)


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_packed_and_compiled(mesh):
    qkv, rope = torch.randn(3, 5, 6, 8), rt.Rope(8)
    shards = spread(qkv, mesh, Shard(1))
    got = rope.apply_qkv(shards, layout="bshd", num_kv_heads=1)
    torch.testing.assert_close(
        [*map(gathered, got)], rope.apply_qkv(qkv, layout="bshd", num_kv_heads=1)
    )
    compiled = torch.compile(
        lambda x: rope(x, layout="bshd")[0], fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(gathered(compiled(shards)), rope(qkv, layout="bshd")[0])


def check_refusals(mesh):
    x, rope = torch.randn(2, 4, 6, 8), rt.Rope(8)
    for bad in (spread(x, mesh, Shard(3)), DTensor.from_local(x, mesh, [Partial()])):
        with pytest.raises(ValueError, match="must be replicated, or sharded over"):
            rope(bad, layout="bshd")
    with pytest.raises(ValueError, match="packed heads"):
        rope.apply_qkv(spread(x, mesh, Shard(2)), layout="bshd", num_kv_heads=1)
    with pytest.raises(TypeError, match="must be DTensors"):
        rope(spread(x, mesh, Shard(0)), x, layout="bshd")
    with pytest.raises(RuntimeError, match="Use apply_rope"):
        rope(spread(x.requires_grad_(), mesh, Shard(0)) * 1, layout="bshd", inplace=True)


class Model(torch.nn.Module):
    def __init__(self, learnable):
        super().__init__()
        self.rope, self.gain = rt.Rope(8, learnable=learnable), torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.rope(x * self.gain, layout="thd", offset=8191)[0]


def check_fsdp(mesh):
    x = torch.randn(3, 2, 8).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for learnable, on_meta in itertools.product((False, True), repeat=2):
        with torch.device("meta" if on_meta else "cpu"):
            model = fully_shard(Model(learnable), mesh=mesh, mp_policy=policy)
        if on_meta:
            torch.nn.init.ones_(model.to_empty(device="cpu").gain)
        plain = Model(learnable).bfloat16()
        for _ in range(2):
            got, want = model(x), plain(x)
            assert torch.equal(got, want)
            (got.float().sum() + want.float().sum()).backward()
            if learnable:
                freqs = model.rope.freqs
                assert freqs.dtype == freqs.grad.dtype == torch.float32
                torch.testing.assert_close(
                    gathered(freqs.grad), plain.rope.freqs.grad, rtol=2**-7, atol=0
                )
                model.zero_grad()
                plain.zero_grad()
                with torch.no_grad():
                    freqs.mul_(1.001)
                    plain.rope.freqs.mul_(1.001)


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    for check in (check_sharded_results, check_packed_and_compiled, check_refusals, check_fsdp):
        check(mesh)
    check_every_form_of_norm(mesh)
    os.environ["ROPE_TRITON_BACKEND"] = "triton"
    check_sharded_gradients(mesh)
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), RANKS)
