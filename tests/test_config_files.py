"""`Rope.from_config` on files, as people really save them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rope_triton as rt
from rope_triton.config.source import MAX_FILE_BYTES

CONFIG = {
    "_name_or_path": "C:\\Users\\Zoë\\模型",
    "model_type": "gpt_neox",
    "hidden_size": 512,
    "num_attention_heads": 8,
    "rotary_pct": 0.5,
    "rotary_emb_base": 25000,
}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_or_its_folder(path, encoding, newline):
    path.write_text(TEXT, encoding=encoding, newline=newline)
    for source in (path, str(path), path.parent, str(path.parent)):
        rope = rt.Rope.from_config(source)
        assert (rope.head_dim, rope.rotary_dim, rope.base) == (64, 32, 25000)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "must be JSON.*line 1 column 1"),
        (b'{"model_type": "llama",\n// mine\n}', "must be JSON.*line 2"),
        ('{"name": "Zoë"}'.encode("cp1252"), "UTF-8.*can't decode byte 0xeb"),
        (b"[" * 200_000, "must be JSON"),
        (b"[1, 2]", r"JSON object, got \[1, 2\]"),
    ],
    ids=["empty", "comment", "cp1252", "deep", "list"],
)
def test_a_broken_file_names_the_cause(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message) as caught:
        rt.Rope.from_config(path)
    assert str(path) in str(caught.value)


def test_a_folder_gives_its_params_json_unless_it_has_a_config_json(path):
    params = path.with_name("params.json")
    params.write_text(json.dumps({"dim": 4096, "n_heads": 32, "rope_theta": 5e5}), encoding="utf-8")
    for source in (params, path.parent):
        rope = rt.Rope.from_config(source)
        assert (rope.head_dim, rope.base, rope.pairing) == (128, 5e5, "interleaved")
    path.write_text(TEXT, encoding="utf-8")
    assert rt.Rope.from_config(path.parent).pairing == "half"


def test_weights_are_refused(tmp_path):
    weights = tmp_path / "model.safetensors"
    with weights.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="at most 32 MiB"):
        rt.Rope.from_config(weights)


def test_a_missing_file_or_a_hub_name(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json', which does not exist"):
        rt.Rope.from_config(tmp_path)
    with pytest.raises(FileNotFoundError, match="AutoConfig"):
        rt.Rope.from_config("some-org/some-model")


def test_transformers_is_not_imported(path):
    path.write_text(TEXT, encoding="utf-8")
    script = (
        "import sys, rope_triton as rt\n"
        "from rope_triton.config import load\n"
        "for source in (*sys.argv[1:], load(sys.argv[1])):\n"
        "    print(rt.Rope.from_config(source).rotary_dim)\n"
        "print('transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", script, path, path.parent]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert printed.split() == ["32", "32", "32", "False"]
