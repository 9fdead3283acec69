"""A tiny random diffusers transformer of any class, and inputs for it, both guessed from names.

Head sizes and RoPE settings keep their defaults, so that each model rotates as it does for real.
"""

import inspect
import re

import diffusers
import torch
from diffusers.models import embeddings, transformers

from tests.oracle import DEVICE
from tests.tiny_models import MOST_PARAMETERS, NotTinyError, liven

BATCH, TEXT, WIDTH = 2, 3, 16
FRAMES, ROWS, COLUMNS = 2, 2, 3  # of patches
_LIMITS = {
    r"(?!patch)\w*layers": 1,
    r"(\w+_)?(num|n)_(\w+_)?heads": 2,
    r"(joint_attention|pooled_projection|text_embed|text|cap_feat)_dim|caption_channels": WIDTH,
    r"(ffn|approximator_hidden)_dim": WIDTH,
}
_SETTINGS = {
    "BriaTransformer2DModel": {"pooled_projection_dim": None},
    "CogVideoXTransformer3DModel": {"use_rotary_positional_embeddings": True},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "Flux2Transformer2DModel": {"guidance_embeds": False},
    "LTXVideoTransformer3DModel": {"cross_attention_dim": 128},
    "LTX2VideoTransformer3DModel": {
        "cross_attention_dim": 256,
        "audio_cross_attention_dim": 128,
        "rope_type": "split",
    },
    "Lumina2Transformer2DModel": {"hidden_size": 192, "num_kv_heads": 1},
    "SanaVideoTransformer3DModel": {"cross_attention_dim": 224},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
    "ZImageTransformer2DModel": {"dim": 256},
}


def classes_with_rope():
    for name, cls in sorted(vars(transformers).items()):
        is_model = inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin)
        if is_model and re.search("rotary|_rope|rope_", inspect.getsource(inspect.getmodule(cls))):
            yield name


def build(name, **changes):
    """In evaluation mode, on the tests' device."""
    cls = getattr(transformers, name)
    settings = {
        key: min(parameter.default, most)
        for key, parameter in inspect.signature(cls.__init__).parameters.items()
        for pattern, most in _LIMITS.items()
        if type(parameter.default) is int and re.fullmatch(pattern, key)
    }
    settings |= _SETTINGS.get(name, {}) | changes
    with torch.device("meta"):
        size = sum(x.numel() for x in cls(**settings).parameters())
    if size > MOST_PARAMETERS:
        raise NotTinyError(f"{size:,} parameters")
    return liven(cls(**settings)).to(DEVICE).eval()


def _guesses(model):
    """The latents are tokens, an image or a video."""
    config, tokens = model.config, FRAMES * ROWS * COLUMNS
    channels = config.get("in_channels")
    yield torch.randn(BATCH, tokens, channels)
    yield torch.randn(BATCH, channels, 2 * FRAMES * ROWS, 2 * COLUMNS)
    yield torch.randn(BATCH, channels, FRAMES, 2 * ROWS, 2 * COLUMNS)
    yield torch.randn(BATCH, FRAMES, channels, 2 * ROWS, 2 * COLUMNS)


def _inputs(model, latents):
    config, tokens = model.config, FRAMES * ROWS * COLUMNS
    axes = len(config.get("axes_dims_rope", ()))
    text, mask = torch.randn(BATCH, TEXT, WIDTH), torch.ones(BATCH, TEXT, dtype=torch.bool)
    known = {
        "hidden_states": latents,
        "timestep": torch.full((BATCH,), 0.5),
        "encoder_hidden_states": text,
        "encoder_attention_mask": mask,
        "pooled_projections": torch.randn(BATCH, WIDTH),
        "guidance": torch.ones(BATCH) if config.get("guidance_embeds") else None,
        "img_ids": torch.randint(30, (tokens, axes)).float(),
        "txt_ids": torch.randint(30, (TEXT, axes)).float(),
        "img_shapes": [[(FRAMES, ROWS, COLUMNS)]] * BATCH,
        "num_frames": FRAMES,
        "height": ROWS,
        "width": COLUMNS,
        "audio_hidden_states": torch.randn(BATCH, 4, config.get("audio_in_channels", 1)),
        "audio_encoder_hidden_states": text,
        "audio_num_frames": 4,
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(BATCH, 2)),
        "x": list(latents),
        "t": torch.full((BATCH,), 0.5),
        "cap_feats": list(text),
        "return_dict": False,
    }
    if "use_rotary_positional_embeddings" in config:  # whose pipeline makes the tables
        size = config.attention_head_dim
        known["image_rotary_emb"] = embeddings.get_1d_rotary_pos_embed(size, tokens, use_real=True)
    names = inspect.signature(model.forward).parameters
    given = {name: x for name, x in known.items() if name in names}
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), given)


def example_inputs(model):
    """The first guess that the model takes. Call it before `patch`, since it runs the model."""
    errors = []
    for latents in _guesses(model):
        inputs = _inputs(model, latents)
        try:
            with torch.no_grad():
                model(**inputs)
        except Exception as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0]
