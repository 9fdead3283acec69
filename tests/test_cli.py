"""`python -m rope_triton`"""

import argparse
import json
import subprocess
import sys

import pytest
import torch

import rope_triton as rt
from rope_triton._launch import runtime
from rope_triton.cli import main, plot, source

CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
HUGE = str(10**400)


@pytest.fixture
def config(tmp_path):
    folder = tmp_path / "$a_{model$"  # would be a syntax error as mathtext
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return str(folder)


def test_check_runs_the_kernel_and_says_where(monkeypatch):
    for name in ("TRITON_INTERPRET", "ROPE_TRITON_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    output = subprocess.check_output([sys.executable, "-m", "rope_triton", "check"], text=True)
    assert ("compiled kernel" if torch.cuda.is_available() else "Triton's interpreter") in output
    assert output.count("  ok ") == 3


def test_check_fails_on_a_wrong_result(monkeypatch, capsys, launches):
    monkeypatch.setattr(
        rt.reference,
        "apply_rope",
        lambda q, k, *_, norm, **__: rt.apply_rope(q, k, _[0], layout="bshd", norm=norm),
    )
    assert main(["check"]) == 1
    assert "FAILED" in capsys.readouterr().out
    assert launches


def test_plot(config, tmp_path):
    output = tmp_path / "plot.png"
    for arguments in (
        [config],
        ["--base", "5e5", "--scaling", "yarn", "--factor", "8", "--original-length", "4096"],
    ):
        assert main(["plot", *arguments, "-o", str(output)]) == 0
        assert output.read_bytes().startswith(b"\x89PNG")
        output.unlink()


def test_decay_is_the_score_of_a_matching_key():
    rope, ones = rt.Rope(16), torch.ones(1, 1, 16)
    far, _ = rt.reference.apply_rope(ones, None, rope.frequencies(), layout="thd", offset=300)
    decay = plot.self_similarity(rope.frequencies(), torch.tensor([300.0], dtype=torch.float64))
    assert decay.item() == pytest.approx(far.mean().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plot", "--scaling", "yarn", "--factor", "2"], "needs --original-length"),
        (["plot", "--factor", "2"], "--factor"),
        (["plot", "--base", "-1"], "base must be greater than 1"),
        (["plot", "missing.json"], "missing.json"),
        (["tune", "some-org/some-model"], "download its config.json"),
        (["plot", "--scaling", "linear", "--factor", "1e-320"], "factor must be"),
        (["plot", "--scaling", "ntk", "--factor", HUGE], "factor must be finite"),
        (["plot", "--scaling", "yarn", "--factor", "2", "--original-length", HUGE], "64 bits"),
        (["plot", "--length", HUGE], "--length must fit in 64 bits"),
        (["plot", "--head-dim", HUGE], "at most 2048"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "advice", "options"),
    [
        ({"model_type": "mine", "rope_theta": 9}, "Pass --pairing half", "--pairing half"),
        ({"rotary_pct": 0.5}, "Pass --rotary-dim.", "--rotary-dim 32"),
        ({"rope_scaling": {"type": "mine"}}, "Pass --scaling.", "--scaling none"),
        ({"model_type": "gemma3_text"}, "--layer-type must be", "--layer-type full_attention"),
        ({"model_type": "qwen2_vl_text"}, "Pass --text-only.", "--text-only"),
    ],
)
def test_advice_names_options(keys, advice, options, tmp_path, capsys):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG | keys))
    assert main(["tune", str(path)]) == 2
    assert advice in capsys.readouterr().err
    parser = argparse.ArgumentParser()
    source.add_config_arguments(parser, required=True)
    assert source.rope_from(parser.parse_args([str(path), *options.split()])).axes is None


@pytest.mark.skipif(not runtime.INTERPRETED, reason="for machines without a GPU")
def test_tune_says_when_there_is_no_gpu(config, capsys, monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_AUTOTUNE", "1")
    assert main(["tune", config]) == 2
    assert "no GPU" in capsys.readouterr().err
