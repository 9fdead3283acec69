"""Random combinations of every option, against a float64 oracle. Each seed is one model.

A model is called at several sizes, so the later calls run on the plan of the first.
"""

import random

import pytest
import torch

import rope_triton as rt
from rope_triton._launch import plans, runtime, tiles
from tests.oracle import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    PAIRINGS,
    assert_same_bits,
    randint,
    randn,
    relabel,
    tensor,
)

TILES = sorted({tile for bucket in tiles.BUCKETS for tile in bucket.tiles})
ANGLES = ["freqs"] * 3 + ["freq_rows", "none", "by_position", "by_token", "by_head"]


class Model:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        pick, sometimes = r.choice, lambda chance=0.5: r.random() < chance
        self.way = pick(["new", "new", "in_place", "packed", "out", "cache", "cache"])
        self.layout = pick(LAYOUTS[:-1] if self.way == "packed" else LAYOUTS)
        self.dtype, self.angles = pick(DTYPES), pick(ANGLES)
        self.rows = 2 if self.angles in ("freq_rows", "by_head") and self.layout != "bsd" else 1
        self.heads = [
            1 if self.layout == "bsd" else self.rows * pick(x) for x in ([1, 3, 5], [1, 2])
        ]
        self.pairs = pick([4, 8, 12, 5])
        self.starts = [pick([0, 0, 8, 3])] * 2
        self.sizes = [self.starts[0] + 2 * self.pairs + pick([0, 0, 8])] * 2
        self.options = {"layout": self.layout, "rotary_start": self.starts[0]}
        if self.way != "packed" and sometimes(0.2):
            self.starts[1], self.sizes[1] = 0, 2 * self.pairs
            self.options["rotary_start"] = tuple(self.starts)
        self.options |= {
            "pairing": pick(PAIRINGS),
            "inverse": sometimes(0.3),
            "scale": pick([1.0, 0.7]),
        }
        has_tables = self.angles.startswith("by_")
        self.per_channel = has_tables and sometimes()
        self.positions = pick(["counted", "shared", "own", "axes", "float"])
        self.contiguous = self.way == "cache" and sometimes(0.4)
        if self.contiguous or (has_tables and (self.per_channel or self.positions == "float")):
            self.positions = pick(["counted", "own"])
        if self.way == "cache" and not self.contiguous and self.positions == "counted":
            self.positions = "own"
        if self.angles in ("by_token", "by_head") and not self.contiguous:
            self.positions = "counted"
        self.ragged = self.layout == "thd" and self.way != "cache" and sometimes()
        self.norm = sometimes(0.6) and {
            "eps": pick([1e-3, None]),
            "weight_offset": pick([0.0, 1.0]),
            "center": sometimes(),
            "over": pick(["head", "token"]),
            "after": sometimes(0.3),
        }
        self.parameters = {
            f"{x}_{kind}": pick([None, None, "shared", "shared", "rows", "flat"])
            for x in "qk"
            for kind in ("weight", "bias")
        }
        self.gain = pick([None, None, "number", "shared", "own"])
        self.learns = self.way in ("new", "in_place", "packed") and pick([0, 0.5, 1, 1])
        self.learned = {
            name: r.random() < self.learns
            for name in [*self.parameters, "angles", "positions", "gain"]
        }
        self.tile = pick(TILES)
        self.writes = {"write_q": sometimes(0.7), "write_k": sometimes(0.7)}

    def heads_tensor(self, batch, length, heads, size, dtype=None):
        """[B, S, H, D], in any order in memory."""
        order = [*self.random.sample(range(3), 3), 3]
        shape = (batch, length, heads, size)
        x = randn(*(shape[dim] for dim in order), dtype=dtype or self.dtype)
        return x.permute(*map(order.index, range(4)))

    def draw(self, batch, length):
        """The keywords of a call; and for the oracle, [B, S, pair] positions and which are live."""
        options, leaves = dict(self.options), []

        def leaf(name, x):
            if self.learned[name]:
                leaves.append(x.requires_grad_())
            return x

        lead = () if self.layout == "thd" else (batch,)
        position, live = torch.arange(length, device=DEVICE), torch.ones(length, device=DEVICE) > 0
        given = None
        if self.ragged:
            options["cu_seqlens"] = tensor([0, 1, 1, length - 1, 0, 0])
            position, live = (position - 1).clamp(min=0), position < length - 1
        if self.positions == "axes":
            options["axes"] = [pair % 2 for pair in range(self.pairs)]
            given = randint(0, 20, 2, batch, length)
            position = given[options["axes"]].permute(1, 2, 0)
        elif self.positions == "float":
            position = given = leaf("positions", randn(*lead, length) * 9)
        elif self.positions != "counted":
            position = given = torch.rand(
                *lead * (self.positions == "own"), 20, device=DEVICE
            ).argsort()[..., :length]
        if self.positions != "axes":
            position = position.expand(batch, length)[..., None]
        if self.angles not in ("by_token", "by_head") or self.contiguous:
            options["offset"] = length % 3
        position = position.double() + options.get("offset", 0)

        width, freqs = self.pairs * (1 + self.per_channel), None
        shapes = {
            "by_position": (24,),
            "by_token": (batch, length),
            "by_head": (1, length, self.rows),
        }
        if self.angles in shapes:
            freqs = rt.CosSin(
                *(leaf("angles", randn(*shapes[self.angles], width)) for _ in "cs"),
                self.per_channel,
            )
        elif self.angles != "none":
            freqs = leaf("angles", randn(*[self.rows][: self.angles == "freq_rows"], self.pairs))
        if self.norm:
            parameters = {}
            for name, form in self.parameters.items():
                heads, size = self.heads[name[0] == "k"], self.sizes[name[0] == "k"]
                shape = {"shared": (size,), "rows": (heads, size), "flat": (heads * size,)}.get(
                    form
                )
                parameters[name] = form and leaf(name, randn(*shape))
            options["norm"] = rt.QKNorm(**parameters, **self.norm)
        if self.gain:
            shape = (*lead * (self.gain == "own"), length)
            options["q_gain"] = 1.5 if self.gain == "number" else leaf("gain", randn(*shape))
        return {"freqs": freqs, "positions": given, **options}, leaves, position, live

    def tables(self, freqs, position):
        """cos and sin as [B, S, G, first or second channel, pair]."""
        if not isinstance(freqs, rt.CosSin):
            angle = position[:, :, None, None] * freqs.double().view(-1, 1, self.pairs)
            return angle.cos(), angle.sin()
        found = []
        for x in (freqs.cos.double(), freqs.sin.double()):
            if x.ndim == 2:
                x = x[position.long(), torch.arange(x.shape[1], device=DEVICE)]
            x = x.unsqueeze(2) if x.ndim == 3 else x
            if self.per_channel and self.options["pairing"] == "interleaved":
                found.append(x.unflatten(-1, (-1, 2)).mT)
            else:
                found.append(x.unflatten(-1, (-1, self.pairs)))
        return found

    def turned(self, x, start, freqs, position):
        if freqs is None:
            return x
        cos, sin = (
            self.options["scale"] * t.repeat_interleave(x.shape[2] // t.shape[2], 2)
            for t in self.tables(freqs, position)
        )
        pair, pairing = torch.arange(self.pairs, device=DEVICE), self.options["pairing"]
        halves, neighbours = (
            (start + pair, start + self.pairs + pair),
            (start + 2 * pair, start + 2 * pair + 1),
        )
        read, write = (
            halves if pairing == "half" else neighbours,
            neighbours if pairing == "interleaved" else halves,
        )
        if self.options["inverse"]:
            read, write, sin = write, read, -sin
        a, b, y = x[..., read[0]], x[..., read[1]], x.clone()
        y[..., write[0]] = a * cos[..., 0, :] - b * sin[..., 0, :]
        y[..., write[1]] = b * cos[..., -1, :] + a * sin[..., -1, :]
        return y

    def truth(self, name, x, options, position, live):
        norm, y = options.get("norm"), x.double()
        turn = self.starts[name == "k"], options["freqs"], position
        y = self.turned(y, *turn) if norm and norm.after else y
        if norm:
            dims = (-1,) if norm.over == "head" else (-2, -1)
            y = y - y.mean(dims, keepdim=True) * norm.center
            y = y / (y.square().mean(dims, keepdim=True) + (norm.eps or 2**-23)).sqrt()
            weight, bias = getattr(norm, f"{name}_weight"), getattr(norm, f"{name}_bias")
            y = (
                y
                if weight is None
                else y * (weight.double().view(-1, y.shape[-1]) + norm.weight_offset)
            )
            y = y if bias is None else y + bias.double().view(-1, y.shape[-1])
        y = y if norm and norm.after else self.turned(y, *turn)
        gain = options.get("q_gain", 1) if name == "q" else 1
        y = y * (gain.double()[..., None, None] if torch.is_tensor(gain) else gain)
        return torch.where(live[:, None, None], y, x.double())

    def check(self, module, batch, length):
        batch = 1 if self.layout == "thd" else batch
        options, leaves, position, live = self.draw(batch, length)
        q, k, v = (
            self.heads_tensor(batch, length, heads, size).requires_grad_(bool(self.learns))
            for heads, size in zip(
                [*self.heads, self.heads[1]], [*self.sizes, self.sizes[1]], strict=True
            )
        )
        want = [self.truth(name, x, options, position, live) for name, x in (("q", q), ("k", k))]
        want = [relabel(y, self.layout) for y in want]
        given = [relabel(x, self.layout) for x in (q, k, v)]
        leaves += [q, k] * bool(self.learns)
        if self.way == "cache":
            return self.check_cache(module, *given, options, want, position)
        if self.way == "packed":
            packed = torch.cat(given, self.layout.index("h"))
            got = module.apply_rope_qkv(packed, num_kv_heads=self.heads[1], **options)
            want, leaves = [*want, given[2].double()], leaves + [v] * bool(self.learns)
        elif self.way == "in_place":
            got = module.apply_rope_(*(relabel(x * 1, self.layout) for x in (q, k)), **options)
        elif self.way == "out":
            got = [relabel(self.heads_tensor(*x.shape), self.layout) for x in (q, k)]
            assert list(map(id, module.apply_rope(*given[:2], out=got, **options))) == list(
                map(id, got)
            )
        else:
            got = module.apply_rope(*given[:2], **options)
        assert_near(got, want)
        if self.learns:
            seeds = [torch.randn_like(y) for y in got]
            assert_near(
                torch.autograd.grad(got, leaves, seeds, materialize_grads=True),
                torch.autograd.grad(
                    want, leaves, [x.double() for x in seeds], materialize_grads=True
                ),
            )

    def check_cache(self, module, q, k, v, options, want, position):
        batch, length = position.shape[:2]
        pools = [self.heads_tensor(batch + 1, 24, self.heads[1], self.sizes[1]) for _ in "kv"]
        place = torch.arange(batch, device=DEVICE)[:, None], position[..., 0].long()
        slots, cache = (
            None,
            [relabel(x[:1] if self.layout == "thd" else x, self.layout) for x in pools],
        )
        if not self.contiguous:
            slots, cache = (
                torch.randperm(batch * 24, device=DEVICE)[: batch * length].view(batch, length),
                pools,
            )
            place, slots = (slots // 24, slots % 24), slots[0] if self.layout == "thd" else slots
        expected, before = [x.clone() for x in pools], (q.clone(), k.clone())
        new_q, new_k = module.apply_rope(q, k, **{**options, **self.for_training(options)})
        assert_near((new_q, new_k), want)
        for pool, x in zip(expected, (new_k, v), strict=True):
            pool[place] = to_bshd(x, self.layout)
        q_fp8 = torch.empty_like(q, dtype=torch.float8_e5m2)
        module.apply_rope_and_cache_(
            q, k, v, rt.KVCache(*cache), slots, **options, **self.writes, q_fp8=q_fp8, q_scale=0.3
        )
        results = zip((new_q, new_k), before, self.writes.values(), strict=True)
        expected += [new if writes else old for new, old, writes in results]
        expected.append((new_q.float() / tensor([0.3])).to(q_fp8.dtype))
        for got, right in zip((*pools, q, k, q_fp8), expected, strict=True):
            assert_same_bits(got.contiguous(), right.contiguous())

    def for_training(self, options):
        """There, tables with a row a token take no positions."""
        return {"positions": None, "offset": 0} if self.angles in ("by_token", "by_head") else {}


def to_bshd(x, layout):
    names = layout.replace("t", "s")
    for name in "bh":
        x, names = (x, names) if name in names else (x[None], name + names)
    return x.permute(*map(names.index, "bshd"))


def assert_near(found, expected):
    """Rounded once, after fp32 arithmetic."""
    for got, want in zip(found, expected, strict=True):
        # The oracle's gradients of 16-bit leaves are rounded too.
        steps = torch.finfo(got.dtype).eps * (0.5 if want.dtype == torch.float64 else 1)
        slack = 2e-5 * max(want.abs().max().item(), 1)
        torch.testing.assert_close(got.double(), want.double(), rtol=steps, atol=slack)


def check_model(seed, module=rt):
    model = Model(seed)
    torch.manual_seed(seed)
    for batch, length in [(3, 5), (1, 3), (4, 7)]:
        model.check(module, batch, length)


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.one_in(5)
def test_on_either_backend(seed, backend, use_tile):
    if not runtime.INTERPRETED or seed % 4 == 0:  # small tiles are slow in the interpreter
        use_tile(Model(seed).tile)
    check_model(seed)


@pytest.mark.parametrize("seed", range(48, 120))
def test_in_the_reference(seed, launches):
    check_model(seed, rt.reference)
    assert not launches


@pytest.mark.parametrize("seed", range(120, 128))
@pytest.mark.one_in(3)
def test_compiled(seed, launches):
    class Compiled:
        def __getattr__(self, name):
            return torch.compile(getattr(rt, name), fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    plans.known.clear()
    check_model(seed, Compiled())
    assert launches
