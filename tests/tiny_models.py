"""A tiny random model of any transformers model type, made by shrinking its default config.

Head sizes and RoPE settings keep their defaults, so that each model rotates as it does for real.
"""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.oracle import DEVICE

VOCAB, BATCH, LENGTH = 256, 2, 7
LAYERS = 2
MOST_PARAMETERS = 140_000_000

_LAYER_COUNTS = r"(num|n)_(\w+_)?layers?|depth|(en|de)coder_layers"
_HEAD_COUNTS = r"(\w+_)?(num|n)_(attention_)?heads?|(en|de)coder_(num_)?attention_heads"
_PARTS = r"(?!per_layer)\w+_config|encoder|decoder"
_WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim")
# The most that each other size may be.
_LIMITS = {
    r"\w*vocab_size\w*": VOCAB,
    r"\w*(intermediate|ffn|mlp)\w*_(size|dim)\w*|n_inner|d_ff": 64,
    r"\w*(key_value|kv)_heads": 1,
    r"(\w+_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts": 2,
    r"num_group|n_group|topk_group|upsample_groups": 1,
    r"\w+_lora_rank": 32,
    r"(linear_num_\w+|index_n|index_num)_heads": 2,
    r"mamba_(chunk_size|d_state)": 16,
}

# Defaults that are None although the model needs a number.
_REQUIRED = {
    "vocab_size": VOCAB,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
_HALF_ROTARY = {
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "head_dim": 128,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": "auto"}
# Where the defaults do not run, or have no layer with RoPE.
_SETTINGS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 256, "ffn_hidden_size": 256},
    },
    # Its attention is unscaled, so with large heads one ulp of a weight moves gradients by 1e-4.
    "embedding_gemma2_text": {"head_dim": 32},
    "esm": {"position_embedding_type": "rotary", "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": _HALF_ROTARY,
    "glm4v_text": {**_HALF_ROTARY, "hidden_size": 256},
    "glm_image_text": {**_HALF_ROTARY, "hidden_size": 256},
    "granitemoehybrid": {
        **_MAMBA,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "rope",
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {
        "head_dim": 128,
        "rope_parameters": {"rope_theta": 1e4, "mrope_section": [16] * 4},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 512},
}


class NotTinyError(Exception):
    pass


def _matching(pattern, settings):
    return [
        key for key, value in settings.items() if type(value) is int and re.fullmatch(pattern, key)
    ]


def _shrink_layers(settings):
    """Keep the first layers, and one of each further kind."""
    for key in _matching(_LAYER_COUNTS, settings):
        count = settings[key]
        lists = [n for n, x in settings.items() if isinstance(x, list) and len(x) == count > 3]
        kinds = {}
        for layer in range(count):
            kinds.setdefault(str([settings[n][layer] for n in lists if "type" in n]), layer)
        kept = sorted({*range(min(count, LAYERS)), *kinds.values()})
        settings[key] = len(kept)
        for name in lists:
            settings[name] = [settings[name][layer] for layer in kept]
        if isinstance(layers := settings.get("per_layer_config"), dict) and "hidden" in key:
            by_index = {int(layer): value for layer, value in layers.items()}
            settings["per_layer_config"] = {
                new: by_index[old] for new, old in enumerate(kept) if old in by_index
            }


def _shrink_heads(settings):
    """Keep two heads of the default size."""
    heads = _matching(_HEAD_COUNTS, settings)
    heads = [key for key in heads if not re.match("mamba|index|linear", key)]
    if not heads:
        return
    count = settings.get("num_attention_heads") or settings[heads[0]]
    for key in _WIDTHS:
        if type(settings.get(key)) is int and settings[key] > 2 * count:
            settings[key] = 2 * ((settings.get("head_dim") or settings[key] // count + 1) // 2 * 2)
    for key in heads:
        settings[key] = 2


def shrink(settings):
    """The smaller twin of a config's dict."""
    settings = {
        key: shrink(value) if isinstance(value, dict) and re.fullmatch(_PARTS, key) else value
        for key, value in settings.items()
        if key not in ("out_features", "out_indices", "stage_names")  # these follow the depth
    }
    settings.update({key: n for key, n in _REQUIRED.items() if settings.get(key, n) is None})
    grouped = settings.get("num_key_value_heads") != settings.get("num_attention_heads")
    _shrink_layers(settings)
    _shrink_heads(settings)
    for pattern, most in _LIMITS.items():
        for key in _matching(pattern, settings):
            settings[key] = min(settings[key], most)
    if settings.get("num_key_value_heads") and not grouped:
        settings["num_key_value_heads"] = 2
    for index, key in enumerate(_matching(r"\w+_token_(id|index)", settings)):
        if settings[key] >= VOCAB // 2:
            settings[key] = VOCAB - 1 - index
    text, vision = settings.get("text_config") or {}, settings.get("vision_config") or {}
    for key in _matching("(out|text)_hidden_size", vision):
        vision[key] = text.get("hidden_size", vision[key])
    return {**settings, **copy.deepcopy(_SETTINGS.get(settings.get("model_type"), {}))}


def tiny_config(model_type, **changes):
    cls = transformers.CONFIG_MAPPING[model_type]
    return cls.from_dict({**shrink(cls().to_dict()), **changes})


def model_class(model_type):
    """The model without a head, where transformers names one."""
    tables = [modeling_auto.MODEL_MAPPING_NAMES]
    tables += [table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES")]
    for table in tables:
        if name := table.get(model_type) if isinstance(table, dict) else None:
            name = name if isinstance(name, str) else name[0]
            if name.endswith("Config") or not hasattr(transformers, name):
                continue
            return getattr(transformers, name)
    return None


def build(model_type, cls=None, **changes):
    """In evaluation mode, on the tests' device."""
    cls = cls or model_class(model_type)
    with torch.device("meta"):
        sketch = cls(tiny_config(model_type, **changes))
    size = sum(x.numel() for x in (*sketch.parameters(), *sketch.buffers()))
    if size > MOST_PARAMETERS:
        raise NotTinyError(f"{size:,} parameters")
    return liven(cls(tiny_config(model_type, **changes))).to(DEVICE, torch.float32).eval()


def liven(model):
    """Vary the weights that start as constants, so that no branch is dead and no norms alike."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and (not weight.any() or (weight == 1).all()):
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def tokens(batch=BATCH, length=LENGTH):
    """Ordinary tokens: the special ones lie at the vocabulary's ends."""
    return torch.randint(10, 30, (batch, length)).to(DEVICE)


def example_inputs(model):
    config, names = model.config, list(inspect.signature(model.forward).parameters)
    if "grid_thw" in names:
        return {
            names[0]: image_patches(model, 16),
            "grid_thw": torch.tensor([[1, 4, 4]]).to(DEVICE),
        }
    inputs = {}
    if "input_ids" in names:
        inputs["input_ids"] = tokens()
    elif "pixel_values" in names:
        size = getattr(config, "patch_size", 16) * 4
        inputs["pixel_values"] = torch.randn(1, 3, size, size).to(DEVICE)
    elif "input_values" in names:
        shape = (1, 1, 8000) if "padding_mask" in names else (1, 4000)
        inputs["input_values"] = torch.randn(shape).to(DEVICE)
    elif "input_features" in names:
        inputs["input_features"] = torch.randn(1, 64, config.num_mel_bins).to(DEVICE)
    elif "inputs_embeds" in names:
        inputs["inputs_embeds"] = torch.randn(BATCH, LENGTH, config.hidden_size).to(DEVICE)
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = tokens()
    if "use_cache" in names:
        inputs["use_cache"] = False
    return inputs


def image_towers(model):
    """The parts that take image grids, which a call with text alone does not reach."""
    return [
        module
        for module in model.modules()
        if module is not model
        and isinstance(module, transformers.PreTrainedModel)
        and "grid_thw" in inspect.signature(module.forward).parameters
    ]


def image_patches(tower, count):
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    first = next(module for module in tower.modules() if isinstance(module, kinds))
    return torch.randn(count, first.weight[0].numel()).to(DEVICE)
