"""Mixtral and Qwen3-MoE: Mistral's and Qwen3's attention, with experts in place of the MLP."""

from dataclasses import replace

from tokenloom.engine.errors import ConfigError, quoted
from tokenloom.engine.models import llama
from tokenloom.engine.models.spec import ExpertNames, Experts, ModelSpec, Settings


def mixtral(config: Settings) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, sliding_window=None)
    spec = llama.mistral(config)
    experts = Experts(
        count=config.get("num_local_experts", int, 8),
        active=config.get("num_experts_per_tok", int, 2),
        inner_size=spec.inner_size,
        renormalized=True,
        layers=tuple(range(len(spec.windows))),
    )
    names = replace(
        spec.names,
        experts=ExpertNames("block_sparse_moe", "w1", "w3", "w2"),
        renames=((".mlp.", ".block_sparse_moe."),),
    )
    return replace(spec, names=names, experts=experts)


def qwen3_moe(config: Settings) -> ModelSpec:
    sliding = config.get("use_sliding_window", bool, False)  # in every layer, unlike Qwen3's
    spec = llama.mistral(config) if sliding else llama.llama(config)
    dense, step = config.get("mlp_only_layers", list, []), config.get("decoder_sparse_step", int, 1)
    if any(type(layer) is not int for layer in dense):
        raise ConfigError(f"config.json: mlp_only_layers must be integers, not {quoted(dense)}")
    experts = Experts(
        count=config.get("num_experts", int, config.get("num_local_experts", int, 128)),
        active=config.get("num_experts_per_tok", int, 8),
        inner_size=config.get("moe_intermediate_size", int, 768),
        renormalized=config.get("norm_topk_prob", bool, False),
        layers=tuple(n for n in range(step - 1, len(spec.windows), step) if n not in dense),
    )
    own = ExpertNames("mlp", "gate_proj", "up_proj", "down_proj")
    names = replace(spec.names, qk_norms=llama.QK_NORMS, experts=own)
    return replace(spec, names=names, experts=experts if experts.layers else None)
