"""Phi-3 and its successors: Mistral with fused projections, and RoPE on part of a head."""

from dataclasses import replace

from tokenloom.engine.models import llama
from tokenloom.engine.models.rope import read_rope, rope_settings
from tokenloom.engine.models.spec import ModelSpec, Settings

_OLD_NAMES = ("su", "yarn")  # of LongRoPE, in this family


def phi3(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, sliding_window=None, original_max_position_embeddings=4096
    )
    settings = rope_settings(config)
    if settings.get("rope_type", settings.get("type")) in _OLD_NAMES:
        settings["rope_type"] = "longrope"
    config.require("hidden_act", "silu", "swish")
    spec = llama.without_rope(config)
    rope, _ = read_rope(settings, spec.head_dim, spec.max_positions, partial=True)
    names = replace(spec.names, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",) * 2)
    return replace(spec, names=names, rope=rope, windows=llama.windows(config, spec, 0))
