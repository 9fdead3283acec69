"""The examples, and the kernel on a real model's activations."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import rope_triton as rt
from examples import serve, train
from tests.oracle import DEVICE, randn, tensor


def test_training_follows_eager(launches):
    history = torch.tensor(train.compare(train.load_text(), steps=4, batch=2, length=8))
    torch.testing.assert_close(history[:, 0], history[:, 1], atol=1e-4, rtol=0)
    assert history[-1, 0] < history[0, 0]
    assert len(launches) == 4 * 2 * train.LAYERS


def test_serving_gives_the_tokens_of_generate(launches, monkeypatch):
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        eos_token_id=None,
    )
    model, batches, decode = LlamaForCausalLM(config).to(DEVICE), [], serve.Server.decode
    prompts = [torch.randint(50, (length,)).tolist() for length in (1, 14, 20, 3, 17)]
    # One request stops early, and the later ones wait for a place and reuse its blocks.
    model.generation_config.eos_token_id = serve.generated(model, prompts[1], 3)[-1]
    monkeypatch.setattr(
        serve.Server,
        "decode",
        lambda server, running: (
            batches.append([len(x.prompt) for x in running]) or decode(server, running)
        ),
    )
    ours, theirs = serve.both_answers(model, prompts, 6, seats=3)
    assert ours == theirs
    assert batches[:3] == [[1, 14, 20], [1, 14, 20], [1, 20, 3]]
    assert 17 in batches[-1] and len(batches[-1]) < 3
    # A graph's replays are not seen here; its trial run and its capture are.
    decodes = len(batches) if DEVICE.type == "cpu" else 2
    assert len(launches) == 2 * (len(prompts) + decodes)


@pytest.mark.download
def test_serving_smollm2(launches):
    assert serve.main(["--tokens", "4", "--seats", "2", *serve.PROMPTS[:3]]) == 0
    assert len(launches) >= 30 * (3 + 2)  # the prompts, and at least two decode steps


@pytest.mark.download
def test_a_layer_of_smollm2_rotated_in_place(launches):
    model = AutoModelForCausalLM.from_pretrained(serve.MODEL, dtype=torch.float32).to(DEVICE)
    text = bytes(train.load_text()[:2000].tolist()).decode(errors="ignore")
    ids = tensor([AutoTokenizer.from_pretrained(serve.MODEL).encode(text)[:256]])
    layer, rope = model.model.layers[10], rt.Rope.from_config(model.config)
    with torch.no_grad():
        hidden = layer.input_layernorm(model(ids, output_hidden_states=True).hidden_states[10])
    tables = model.model.rotary_emb(hidden, torch.arange(256, device=DEVICE)[None])
    projections = [getattr(layer.self_attn, f"{name}_proj") for name in "qkv"]
    leaves, seed = [hidden.requires_grad_(), *(p.weight for p in projections)], randn(1, 9, 256, 64)

    def attention(turn):
        q, k, v = (p(hidden).view(1, 256, -1, 64).transpose(1, 2) for p in projections)
        output = F.scaled_dot_product_attention(*turn(q, k), v, is_causal=True, enable_gqa=True)
        return output, *torch.autograd.grad(output, leaves, seed)

    ours = attention(lambda q, k: rope(q, k, layout="bhsd", inplace=True))
    theirs = attention(lambda q, k: apply_rotary_pos_emb(q, k, *tables))
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)]
    print("relative error of the output, dx, dWq, dWk and dWv:", [f"{e:.1e}" for e in errors])
    assert max(errors) < 2e-5  # transformers rounds angles of up to 256 radians to fp32
    assert len(launches) == 2


@pytest.mark.download
def test_smollm2s_activations_in_steps_of_changing_length(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_TRITON_AUTOTUNE", "1")
    monkeypatch.setenv("ROPE_TRITON_CACHE_DIR", str(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(serve.MODEL, dtype=torch.float32).to(DEVICE)
    text = bytes(train.load_text()[:8000].tolist()).decode(errors="ignore")
    counts = [300, 1, 7, 95, 2, 311, 33, 1, 18]
    ids = tensor([AutoTokenizer.from_pretrained(serve.MODEL).encode(text)[: sum(counts)]])
    rope, positions, errors = (
        rt.Rope.from_config(model.config),
        torch.arange(sum(counts), device=DEVICE),
        [],
    )
    with torch.no_grad():
        whole = model(ids, output_hidden_states=True)
        for index in (0, 10, 29):
            layer, theirs = model.model.layers[index], whole.past_key_values.layers[index]
            hidden = layer.input_layernorm(whole.hidden_states[index])
            qkv = torch.cat([getattr(layer.self_attn, f"{x}_proj")(hidden[0]) for x in "qkv"], 1)
            q, k, v = qkv.view(-1, 15, 64).split([9, 3, 3], 1)
            tables = model.model.rotary_emb(hidden, positions[None])
            want_q, _ = apply_rotary_pos_emb(q[None], k[None], *tables, unsqueeze_dim=2)
            cache = rt.KVCache(*qkv.new_zeros(2, 48, 16, 3, 64))
            slots = torch.randperm(768, device=DEVICE)
            for step in zip(*(x.split(counts) for x in (q, k, v, slots, positions)), strict=True):
                rope.apply_and_cache_(*step[:3], cache, *step[3:])
            keys, values = (x.flatten(0, 1)[slots].transpose(0, 1) for x in cache[:2])
            assert torch.equal(values, theirs.values[0])
            errors += [
                (a - b).norm() / b.norm() for a, b in ((q, want_q[0]), (keys, theirs.keys[0]))
            ]
    print(f"largest relative error of q and the cached keys: {max(errors):.1e}")
    print(len(launches), "launches;", len(list(tmp_path.iterdir())), "tuned")
    assert max(errors) < 2e-5  # transformers rounds angles of up to 768 radians to fp32
    assert len(launches) >= 3 * len(counts)
