"""What `patch` takes on, and what it leaves to the model: at patch time and at each call."""

import copy
import sys

import pytest
import torch
from torch import nn

import rope_triton as rt
from rope_triton.patching import discovery
from rope_triton.patching.retagging import Retagger
from rope_triton.patching.table_probe import probe_module
from rope_triton.patching.tagging import Tagger
from tests import oracle
from tests.oracle import DEVICE, randn

WIDTH = 8
POSITIONS = [[0, 1, 2, 3, 4], [7, 7, 0, 1, 2]]


def swap_halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1, gain=1):
    cos, sin = (gain * x.unsqueeze(unsqueeze_dim) for x in (cos, sin))
    length = q.shape[2] if unsqueeze_dim == 1 else None
    q_cos, q_sin = (x[:, :, :length] for x in (cos, sin))
    return q * q_cos + swap_halves(q) * q_sin, k * cos + swap_halves(k) * sin


ROTATE = apply_rotary_pos_emb


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.inv_freq = nn.Buffer(oracle.frequencies(WIDTH))

    def angles(self, position_ids):
        return position_ids[..., None].float() * self.inv_freq.float()

    def forward(self, x, position_ids):
        angles = self.angles(position_ids)
        if angles.shape[-1] < WIDTH:
            angles = torch.cat((angles, angles), -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Toy(nn.Module):
    def __init__(self, rotary=Rotary):
        super().__init__()
        self.rotary = rotary().to(DEVICE)

    def forward(self, q, k, positions=POSITIONS, edit=lambda *tables: tables, like=None, **options):
        cos, sin = edit(*self.rotary(q if like is None else like, oracle.tensor(positions)))
        return apply_rotary_pos_emb(q, k, cos, sin, **options)


def twins(rotary=Rotary):
    plain = Toy(rotary)
    model = copy.deepcopy(plain)
    return model, plain, rt.patch(model)


def heads(count=2, batch=2, length=5, dtype=torch.float32):
    return randn(batch, count, length, WIDTH, dtype=dtype)


def test_the_report_says_what_and_how():
    assert str(twins()[2]) == (
        "Patched:\n"
        "  rotary (Rotary): exact angles\n"
        "  test_patch_proofs.apply_rotary_pos_emb: half pairing, q and k in one launch"
    )


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_angles_are_exact_at_far_positions(dtype, launches):
    model, _, _ = twins()
    positions = [[1_000_003 + 17 * i for i in range(5)]]
    q, k = heads(4, dtype=dtype), heads(dtype=dtype)
    angles = oracle.angles(oracle.tensor(positions), model.rotary.inv_freq)
    for got, x in zip(model(q, k, positions), (q, k), strict=True):
        oracle.assert_rounded(got.transpose(1, 2), oracle.rotate(x.transpose(1, 2), angles))
    assert len(launches) == 1


def test_the_layout_option_is_followed(launches):
    model, plain, _ = twins()
    q, k = heads(5), heads(5)  # as many heads as tokens: only the option tells them apart
    for dim in (1, 2):
        torch.testing.assert_close(model(q, k, unsqueeze_dim=dim), plain(q, k, unsqueeze_dim=dim))
    assert len(launches) == 2


PASSED_ON = {
    "dtypes differ": lambda: (heads(), heads(dtype=torch.bfloat16), {}),
    "token counts differ": lambda: (heads(length=3), heads(), {}),
    "batches differ": lambda: (heads(), heads(batch=1), {}),
    "the tables broadcast q": lambda: (heads(batch=1), heads(batch=1), {}),
    "one position for all": lambda: (heads(), heads(), {"positions": [[3]]}),
    "float64": lambda: (heads().double(), heads().double(), {}),
    "wider tables": lambda: (heads().half(), heads().half(), {"like": heads()}),
    "another option": lambda: (heads(), heads(), {"gain": 2}),
}
EDITS = {
    "a new cos": lambda cos, sin: (cos / 2, sin),
    "a new sin": lambda cos, sin: (cos, -sin),
    "swapped": lambda cos, sin: (sin, cos),
    "cos in place": lambda cos, sin: (cos.mul_(oracle.tensor(range(WIDTH))), sin),
    "sin in place": lambda cos, sin: (cos, sin.zero_()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_the_kernel_reads_edited_tables(edit, mode, launches):
    model, plain, report = twins()
    q, k = heads(), heads()
    with mode():
        torch.testing.assert_close(model(q, k, edit=EDITS[edit]), plain(q, k, edit=EDITS[edit]))
    assert len(launches) == 1
    assert report.calls == {("rotations", "with the model's tables"): 1}


@pytest.mark.parametrize("case", PASSED_ON)
def test_calls_outside_the_proof_run_the_models_code(case, launches):
    model, plain, report = twins()
    q, k, options = PASSED_ON[case]()
    with pytest.warns(UserWarning, match="has not reached the kernel") as warned:
        for _ in range(2):
            got, want = model(q, k, **options), plain(q, k, **options)
            torch.testing.assert_close(got, want, atol=0, rtol=0)
    ((reason, count),) = report.other_calls.items()
    assert (len(launches), report.kernel_calls, count, len(warned)) == (0, 0, 2, 1)
    assert reason in str(warned[0].message)


def test_the_report_counts_the_calls(launches):
    model, _, report = twins()
    model(heads(), heads())
    model(heads().double(), heads().double())
    assert (len(launches), report.kernel_calls) == (1, 1)
    assert str(report).endswith(
        "Calls so far:\n"
        "  rotations: 1 did not take the kernel, because q is torch.float64\n"
        "  rotations: 1 took the kernel, with the positions"
    )


def test_the_pytorch_backend_is_not_reported_as_the_kernel(monkeypatch, launches):
    model, _, report = twins()
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    with pytest.warns(UserWarning, match="the PyTorch backend runs"):
        model(heads(), heads())
    assert (len(launches), report.kernel_calls) == (0, 0)


def test_a_model_whose_layers_are_replaced_says_so():
    model, _, _ = twins()
    model.forward = lambda: None
    with pytest.warns(UserWarning, match="none of its patched layers has run"):
        model()


def test_a_function_that_is_replaced_later_is_respected(monkeypatch, launches):
    model, _, report = twins()
    model(heads(), heads())
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary_pos_emb", lambda q, k, *_: (k, q))
    q, k = heads(), heads()
    assert model(q, k)[0] is k
    assert report.other_calls == {"something has replaced the function": 1}


def test_any_caller_reaches_the_kernel_with_the_modules_tables(launches):
    model, plain, _ = twins()
    q, k, positions = heads(), heads(), oracle.tensor(POSITIONS)
    got, want = (apply_rotary_pos_emb(q, k, *m.rotary(q, positions)) for m in (model, plain))
    torch.testing.assert_close(got, want)
    assert len(launches) == 1


def test_a_layer_without_source_is_still_patched(launches):
    scope = {}
    text = "def forward(self, q, k, p): return apply_rotary_pos_emb(q, k, *self.rotary(q, p))"
    exec(text, globals(), scope)
    plain = type("Typed", (nn.Module,), scope)()
    plain.rotary = Rotary()
    model, inputs = copy.deepcopy(plain), (heads(), heads(), oracle.tensor(POSITIONS))
    assert "source cannot be found" in rt.patch(model).left_alone["Typed.forward"]
    torch.testing.assert_close(model(*inputs), plain(*inputs))
    assert len(launches) == 1


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there it steps aside for Inductor")
def test_a_compiled_model_sees_a_table_edited_in_place(launches):
    model, plain, _ = twins()
    q, k, options = heads(), heads(), {"edit": EDITS["cos in place"]}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, **options), plain(q, k, **options))
    assert len(launches) == 1


def test_a_call_that_the_model_refuses_still_fails():
    model, _, _ = twins()
    with pytest.raises(RuntimeError, match="must match"):
        model(randn(2, 2, 5, 2 * WIDTH), randn(2, 2, 5, 2 * WIDTH))
    with pytest.raises(TypeError, match="unknown"):
        model(heads(), heads(), unknown=1)


def test_an_earlier_hook_that_changes_the_tables_is_respected():
    plain = Toy()
    plain.rotary.register_forward_hook(lambda module, args, tables: (tables[0], -tables[1]))
    model, q, k = copy.deepcopy(plain), heads(), heads()
    rt.patch(model)
    torch.testing.assert_close(model(q, k), plain(q, k))


def test_a_kernel_failure_is_raised(monkeypatch):
    model, _, _ = twins()
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "unheard of")
    with pytest.raises(ValueError, match="ROPE_TRITON_BACKEND"):
        model(heads(), heads())


class LearnedRotary(Rotary):
    def __init__(self):
        super().__init__()
        self.stretch = nn.Parameter(torch.ones(WIDTH // 2))

    def angles(self, position_ids):
        return super().angles(position_ids) * self.stretch


class ClampedRotary(Rotary):
    def angles(self, position_ids):
        return super().angles(position_ids.clamp(max=4096))


class RecomputedRotary(Rotary):
    def angles(self, position_ids):
        return position_ids[..., None] * oracle.frequencies(WIDTH).to(position_ids.device)


class ShrunkInTrainingRotary(Rotary):
    def angles(self, position_ids):
        return super().angles(position_ids) / (2 if self.training else 1)


@pytest.mark.parametrize(
    "rotary", [LearnedRotary, ClampedRotary, RecomputedRotary, ShrunkInTrainingRotary]
)
def test_other_angles_come_from_the_models_tables(rotary, launches):
    model, plain, report = twins(rotary)
    assert report.patched[f"rotary ({rotary.__name__})"] == "the model's tables"
    q, k, positions = heads(), heads(), [[0, 1, 2, 5000, 9000]]
    torch.testing.assert_close(model(q, k, positions), plain(q, k, positions))
    assert len(launches) == 1


def test_trained_frequencies_get_their_gradient(launches):
    model, plain, _ = twins(LearnedRotary)
    q, k = heads(), heads()
    for m in (model, plain):
        torch.mul(*m(q, k)).square().sum().backward()
    torch.testing.assert_close(
        model.rotary.stretch.grad, plain.rotary.stretch.grad, rtol=1e-4, atol=0
    )
    assert len(launches) == 2


class AxialRotary(Rotary):
    def angles(self, position_ids):
        every = super().angles(position_ids.expand(3, -1, -1))
        return torch.stack([every[axis, ..., i] for i, axis in enumerate((2, 0, 0, 1))], -1)


def test_each_frequency_finds_its_axis(launches):
    model, plain, report = twins(AxialRotary)
    assert report.patched["rotary (AxialRotary)"] == "exact angles"
    q, k = heads(), heads()
    for shape in ((3, 2, 5), (3, 1, 5), (1, 2, 5), (2, 5)):
        positions = torch.randint(20, shape).tolist()
        torch.testing.assert_close(model(q, k, positions), plain(q, k, positions))
    assert len(launches) == 4


class UnpairedRotary(Rotary):
    def angles(self, position_ids):
        half = super().angles(position_ids)
        return torch.cat((half, 2 * half), -1)


class GridRotary(Rotary):
    def forward(self, pixel_values, _):
        return super().forward(pixel_values, oracle.tensor(POSITIONS) // 2)


@pytest.mark.parametrize("rotary", [UnpairedRotary, GridRotary])
def test_the_kernel_reads_tables_of_any_origin(rotary, launches):
    model, plain, report = twins(rotary)
    assert report.patched[f"rotary ({rotary.__name__})"] == "the model's tables"
    q, k = heads(), heads()
    torch.testing.assert_close(model(q, k), plain(q, k))
    assert len(launches) == 1


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_replaced_forward_is_followed(patch_first, launches):
    model, plain = Toy(), Toy(ClampedRotary)
    if patch_first:
        rt.patch(model)
    model.rotary.forward = plain.rotary.forward
    if not patch_first:
        rt.patch(model)
    q, k, positions = heads(), heads(), [[0, 1, 2, 5000, 9000]]
    torch.testing.assert_close(model(q, k, positions), plain(q, k, positions))
    assert len(launches) == 1


@pytest.mark.parametrize(
    "impostor",
    [
        lambda q, k, cos, sin: ROTATE(q, k, cos, sin * 1.001),
        lambda q, k, cos, sin: (ROTATE(q, k, cos, sin)[0], k),
        lambda q, k, cos, sin: ROTATE(q, k.detach(), cos, sin),
        lambda q, k, cos, sin: ROTATE(q, k / 2 + k.detach() / 2, cos, sin),
        lambda q, k, cos, sin: ROTATE(q.float(), k.float(), cos, sin),
        lambda q, k, cos, sin, sections: ROTATE(q, k, cos, sin),
    ],
    ids=["sin", "q only", "no gradient", "gradient", "upcast", "extra argument"],
)
def test_a_function_that_only_has_the_name_is_left_alone(impostor, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary_pos_emb", impostor)
    with pytest.raises(
        ValueError, match=r"Left alone:\n.*apply_rotary_pos_emb: (on random|it takes)"
    ):
        rt.patch(Toy())
    assert apply_rotary_pos_emb is impostor


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q):
        raise KeyboardInterrupt  # which no probe would catch


def launch_a_kernel(q):
    return Kernel.apply(q)


@pytest.mark.parametrize(
    "foreign",
    [
        lambda q, k, cos, sin: (launch_a_kernel(q), k),
        lambda q, k, cos, sin: torch.ops.others.rope(q, k, cos, sin),
    ],
    ids=["autograd function", "custom op"],
)
def test_a_probe_runs_no_other_kernel(foreign, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary_pos_emb", foreign)
    with pytest.raises(ValueError, match="apply_rotary_pos_emb: it may launch a kernel"):
        rt.patch(Toy())


def test_a_function_proven_for_shared_tables_keeps_other_calls(monkeypatch, launches):
    def first_row_only(q, k, cos, sin):
        return ROTATE(q, k, cos[:1], sin[:1])

    monkeypatch.setattr(sys.modules[__name__], "apply_rotary_pos_emb", first_row_only)
    model, plain, _ = twins()
    q, k = heads(), heads()
    for positions in (POSITIONS[:1], POSITIONS):
        torch.testing.assert_close(model(q, k, positions), plain(q, k, positions))
    assert len(launches) == 1


def test_patching_nothing_is_an_error():
    with pytest.raises(ValueError, match="got a Linear with no rotary embedding module"):
        rt.patch(nn.Linear(2, 2))


@pytest.mark.parametrize("function", [rt.patch, rt.unpatch])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got 'llama'"):
        function("llama")


def test_probing_disturbs_nothing_and_ignores_the_callers_modes(monkeypatch, launches):
    unprobed = lambda q, k, cos, sin: ROTATE(q, k, cos, sin)  # noqa: E731
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary_pos_emb", unprobed)
    model = Toy().eval()
    state, freqs = torch.get_rng_state(), model.rotary.inv_freq.clone()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            report = rt.patch(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert report.patched["rotary (Rotary)"] == "exact angles"
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model.rotary.inv_freq, freqs)
    assert not model.rotary.training
    assert not launches


class PatchRotary(Rotary):
    def angles(self, position_ids):
        return super().angles(position_ids[:, 0] + 3 * position_ids[:, 1])


class PatchAttention(nn.Module):
    def forward(self, q, k, position_embeddings):
        return apply_rotary_pos_emb(q, k, *position_embeddings, unsqueeze_dim=-2)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.rotary, self.attention = PatchRotary().to(DEVICE), PatchAttention()

    def forward(self, q, k):
        tables = tuple(x.flip(0) for x in self.rotary(q, oracle.tensor(POSITIONS).T))
        return self.attention(q, k, position_embeddings=tables)


def test_an_image_tower_of_the_first_release_keeps_its_reordered_tables(launches):
    plain, q, k = Tower(), randn(5, 3, WIDTH), randn(5, 3, WIDTH)
    model = copy.deepcopy(plain)
    tagger = Tagger(probe_module(model.rotary), discovery.apply_functions(model))
    model.rotary.register_forward_hook(tagger, with_kwargs=True)
    model.attention.register_forward_pre_hook(Retagger("halves"), with_kwargs=True)
    torch.testing.assert_close(model(q, k), plain(q, k))
    rt.unpatch(model)
    model(q, k)
    assert len(launches) == 1
