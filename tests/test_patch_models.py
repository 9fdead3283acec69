"""A sample of the sweep, with one model of each kind, and one real checkpoint."""

import copy
import inspect
import math

import pytest
import torch

import rope_triton as rt
from tests.oracle import DEVICE

transformers = pytest.importorskip("transformers")

from tests import model_sweep  # noqa: E402

EXACT, TABLES = "exact angles", "the model's tables"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model_type", "angles", "launches", "norms"),
    [
        slow("phi3", EXACT, 1, 0),  # views of one projection
        ("gpt_neox", EXACT, 1, 0),  # only the first channels turn
        ("glm", EXACT, 1, 0),  # neighbours pair, from tables that repeat in halves
        ("deepseek_v3", EXACT, 1, 0),  # reads neighbours and writes halves
        ("deepseek_v2", EXACT, 1, 0),  # complex tables
        slow("gpt_oss", EXACT, 1, 0),  # half-width tables, and YaRN
        ("gemma3_text", EXACT, 1, 2),  # 1 + weight, and frequencies for each layer type
        ("olmo3", EXACT, 1, 2),  # one norm over all heads
        slow("chameleon", EXACT, 1, 2),  # a LayerNorm with weights for each head
        ("nanochat", EXACT, 1, 2),  # turns backwards, and then norms without weights
        ("hunyuan_vl_text", TABLES, 1, 2),  # a pair's two channels have different angles
        ("qwen3_vl_text", EXACT, 1, 2),  # interleaved position axes
        ("dinov3_vit", TABLES, 1, 0),  # its first tokens do not turn
        ("qwen2_5_vl_vision", TABLES, 1, 0),  # reorders its tables
        slow("gemma4_text", EXACT, 2, 2),  # q and k in separate calls
        slow("qwen3_5_text", EXACT, 1, 2),  # q has gaps
        slow("qwen2_vl", f"{EXACT}, {TABLES}", 1, 0),  # position axes in sections
        slow("modernbert", EXACT, 1, 0),
        slow("mlcd", TABLES, 1, 0),  # learns a row of its tables
    ],
)
def test_the_same_results_from_the_kernel(model_type, angles, launches, norms, monkeypatch):
    """The counts are for each layer."""
    if model_sweep.tiny_models.model_class(model_type) is None:
        pytest.skip("this transformers has no such model")
    monkeypatch.setattr(model_sweep.tiny_models, "LAYERS", 1)
    outcome = model_sweep.check(model_type)
    assert (outcome.status, outcome.detail) == (model_sweep.PATCHED, angles)
    layers = outcome.calls // launches
    assert (outcome.launches, outcome.fused) == (layers * launches, layers * norms)


@pytest.mark.download
def test_smollm2_has_the_same_perplexity_and_greedy_text(launches):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    model = copy.deepcopy(plain)
    rt.patch(model)

    prose = tokenizer(inspect.getdoc(copy), return_tensors="pt").input_ids[:, :256].to(DEVICE)
    with torch.no_grad():
        got, want = (math.exp(m(prose, labels=prose).loss) for m in (model, plain))
    print(f"perplexity of {prose.numel()} tokens: {got:.5f} patched, {want:.5f} unpatched")
    assert got == pytest.approx(want, rel=1e-5)

    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    steps = 32
    settings = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}
    got, want = (m.generate(**prompt.to(DEVICE), **settings)[0, -steps:] for m in (model, plain))
    print(f"greedy text: {tokenizer.decode(got)!r}")
    assert torch.equal(got, want)
    assert len(launches) == model.config.num_hidden_layers * (1 + steps)
