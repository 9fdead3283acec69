"""A patched model gives the same results, however it is run, copied or stored."""

import copy
import inspect
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import rope_triton as rt
from rope_triton.patching import report_of
from tests import oracle
from tests.oracle import DEVICE
from tests.patched_models import (
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    causal_lm,
    tiny_models,
    transformers,
    twins,
    with_norm,
)

tokens = tiny_models.tokens
qwen3 = transformers.models.qwen3.modeling_qwen3
STORED = Path(__file__).parent / "data" / "stored_v1"


@pytest.mark.versions
def test_train_and_eval_launch_once_a_layer_each_way(launches):
    model, plain = twins()
    for training in (True, False):
        launches.clear()
        assert_trains_alike(model.train(training), plain.train(training), tokens())
        assert with_norm(launches) == [True, True]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_left_padding(cache, launches):
    model, plain = twins()
    ids, mask = tokens(), torch.ones_like(tokens())
    mask[0, :3] = 0
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got, want = (
        m.generate(ids, attention_mask=mask, cache_implementation=cache, **settings)
        for m in (model, plain)
    )
    assert torch.equal(got.sequences, want.sequences)
    assert_same(got.logits, want.logits)
    assert len(launches) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, launches):
    model, plain = twins()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model.train(), plain.train(), tokens(), use_cache=False)
    assert len(launches) == 3


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(patch_first, launches):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = causal_lm()
    plain = with_lora(copy.deepcopy(model))
    if patch_first:
        rt.patch(model)
    model = with_lora(model)
    if not patch_first:
        rt.patch(model)
    assert_trains_alike(model, plain, tokens())
    assert len(launches) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_independent(clone, launches):
    model, plain = twins()
    duplicate, plain = clone(model), clone(plain)
    rt.unpatch(model)
    model.model.rotary_emb.inv_freq.zero_()
    assert_same_logits(duplicate, plain, tokens())
    assert with_norm(launches) == [True]


@pytest.mark.slow
def test_a_pickle_is_patched_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # the new process chooses for itself
    model, plain = twins()
    ids = tokens()
    torch.save((model, ids, plain(ids).logits), tmp_path / "model.pt")
    script = (
        "import sys; from tests.conftest import LAUNCHES; import torch\n"
        "model, ids, logits = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(model(ids).logits, logits, atol=2e-5, rtol=0)\n"
        "print(len(LAUNCHES))"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt"]
    assert int(subprocess.check_output(command).split()[-1]) == 1


@pytest.mark.versions
def test_a_pickle_patches_the_code_again(launches):
    model, plain = twins("olmo3")
    attention = type(model.model.layers[0].self_attn)
    stored, patched_code = pickle.dumps(model), inspect.unwrap(attention.forward).__code__
    rt.unpatch(model)
    assert inspect.unwrap(attention.forward).__code__ is not patched_code
    loaded = pickle.loads(stored)
    assert_same_logits(loaded, plain, tokens())
    assert with_norm(launches) == [True]
    assert report_of(loaded).kernel_calls == 3
    rt.unpatch(loaded)


@pytest.mark.versions
@pytest.mark.parametrize("path", sorted(STORED.glob("llama-*.pt")), ids=lambda path: path.stem)
def test_a_pickle_of_the_first_release(path, launches):
    has_kernels = isinstance(qwen3.apply_rotary_pos_emb, torch.nn.Module)
    try:
        stored = torch.load(path, weights_only=False)
    except ModuleNotFoundError as error:
        if has_kernels or not error.name.startswith("kernels"):
            raise
        pytest.skip("transformers itself needs the `kernels` package to load it")
    model = stored["model"].to(DEVICE)
    report = report_of(model)
    if path.stem == f"llama-{transformers.__version__}{'-kernels' * has_kernels}":
        assert_same([model(stored["ids"].to(DEVICE))[0].cpu()], [stored["result"]])
        assert len(launches) == report.kernel_calls == model.config.num_hidden_layers
    freqs = model.rotary_emb.inv_freq.clone()
    assert torch.equal(model.bfloat16().rotary_emb.inv_freq, freqs)
    rt.unpatch(model)
    assert not model.rotary_emb._forward_hooks


def test_save_pretrained_writes_the_same_files(tmp_path, launches):
    model, plain = twins()
    model.save_pretrained(tmp_path / "patched")
    plain.save_pretrained(tmp_path / "plain")
    got, want = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("patched", "plain")
    )
    assert got == want
    loaded = type(model).from_pretrained(tmp_path / "patched").to(DEVICE)
    rt.patch(loaded)
    assert_same_logits(loaded.train(), plain, tokens())
    assert with_norm(launches) == [True]


def test_other_instances_keep_their_bits(launches):
    other, ids = causal_lm(), tokens()
    before = other(ids).logits
    model = causal_lm()
    rt.patch(model)
    oracle.assert_same_bits(other(ids).logits, before)
    assert not launches


def test_patching_twice_then_unpatching_leaves_no_trace(launches):
    model, ids = causal_lm(), tokens()
    before, state = model(ids).logits, [set(vars(module)) for module in model.modules()]
    assert rt.patch(model) == rt.patch(model)
    model(ids)
    assert with_norm(launches) == [True]
    rt.unpatch(model)
    rt.unpatch(model)
    oracle.assert_same_bits(model(ids).logits, before)
    assert len(launches) == 1
    assert type(model.model.rotary_emb) is qwen3.Qwen3RotaryEmbedding
    assert [set(vars(module)) for module in model.modules()] == state
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())


@pytest.mark.versions
def test_the_last_unpatch_restores_the_global_code():
    def current():
        source = transformers.models.olmo.modeling_olmo
        function, method = source.apply_rotary_pos_emb, source.OlmoAttention.forward
        return function, type(function), inspect.unwrap(method).__code__

    first, second = (tiny_models.build("olmo") for _ in range(2))
    original = current()
    rt.patch(first)
    rt.patch(second)
    rt.unpatch(first)
    assert current()[:2] != original[:2]
    assert current()[2] != original[2]
    rt.unpatch(second)
    assert current() == original


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scalings_follow_the_live_module(scaling, launches):
    parameters = {"rope_theta": 100.0, "original_max_position_embeddings": 6, **scaling}
    model, plain = twins("llama", max_position_embeddings=8, rope_parameters=parameters)
    batches = [tokens(1, length) for length in (5, 12, 4)]
    for m in (model, plain):  # one backward pass, after the frequencies have changed twice
        sum(m(ids, labels=ids).loss for ids in batches).backward()
    assert_same(*([x.grad for x in m.parameters()] for m in (model, plain)))
    assert len(launches) == 3 * 2
    assert rt.patch(model).patched["model.rotary_emb (LlamaRotaryEmbedding)"] == "exact angles"


@pytest.mark.slow
def test_an_image_and_its_text_through_generate(launches):
    model = tiny_models.build("qwen2_vl", transformers.Qwen2VLForConditionalGeneration)
    config = model.config
    model.model.visual.merger.mlp[-1] = torch.nn.Linear(
        model.model.visual.merger.hidden_size, config.text_config.hidden_size, device=DEVICE
    )
    plain = copy.deepcopy(model)
    rt.patch(model)
    ids = tokens(1, 10)
    ids[0, 2:6] = config.image_token_id
    inputs = {
        "pixel_values": tiny_models.image_patches(model.model.visual, 16),
        "image_grid_thw": oracle.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (m.generate(ids, **inputs, **settings).logits for m in (model, plain))
    assert_same(got, want)
    assert len(launches) == config.vision_config.depth + 2 * config.text_config.num_hidden_layers


def test_autocast_runs_the_kernel_and_is_no_less_accurate(launches):
    model, plain = twins()
    ids = tokens(4, 16)
    exact = plain(ids).logits
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = ((m(ids).logits - exact).norm() for m in (model, plain))
    assert with_norm(launches) == [True]
    assert ours <= 1.1 * theirs


def test_a_model_patched_on_the_meta_device(launches):
    plain = causal_lm()
    with torch.device("meta"):
        model = type(plain)(plain.config).to(torch.bfloat16)
        rt.patch(model)
    model.to_empty(device=DEVICE).float().load_state_dict(plain.state_dict())
    model.model.rotary_emb.inv_freq.copy_(plain.model.rotary_emb.inv_freq)
    assert_same_logits(model, plain, tokens())
    assert with_norm(launches) == [True]


@pytest.mark.versions
def test_a_model_under_accelerate_hooks(launches):
    hooks = pytest.importorskip("accelerate.hooks")
    model = causal_lm()
    plain = copy.deepcopy(model)
    for module in model.model.modules():  # as a `device_map` over several GPUs has them
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(DEVICE))
    rt.patch(model)
    assert_same_logits(model, plain, tokens())
    assert with_norm(launches) == [True]


@pytest.mark.parametrize("model_type", ["llama", "phimoe"])
def test_the_tables_are_freed_without_the_collector(model_type, monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")  # the interpreter keeps its arguments
    model, _ = twins(model_type)
    x = oracle.randn(1, 3, 32)
    cos, sin = model.model.rotary_emb(x, oracle.tensor([[0, 1, 2]]))
    with torch.no_grad():
        model.model.layers[0].self_attn(x, position_embeddings=(cos, sin), attention_mask=None)
    assert report_of(model).calls.total() == 1
    storage = weakref.ref(cos.untyped_storage())
    del cos
    assert storage() is None


def test_importing_the_library_does_not_import_the_model_libraries():
    script = "import sys, rope_triton; assert not {'transformers', 'diffusers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
