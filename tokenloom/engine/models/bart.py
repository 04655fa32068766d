"""BART, and Whisper, which has the same layers with their norms in front."""

from dataclasses import replace

from tokenloom.engine.errors import ConfigError
from tokenloom.engine.models.spec import SHARED_EMBEDDINGS, Cross, ModelSpec, Names, Settings

_ACTIVATIONS = {
    "gelu": "GELU", "relu": "RELU", "gelu_new": "GELU_TANH", "gelu_pytorch_tanh": "GELU_TANH",
}  # fmt: skip
_PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"
_CROSS = Cross("encoder_attn_layer_norm", *(f"encoder_attn.{part}" for part in _PROJECTIONS))


def bart(config: Settings) -> ModelSpec:
    config.require("tie_word_embeddings", True)
    scaled = config.get("scale_embedding", bool, False)

    def stack(name: str) -> ModelSpec:
        spec = _stack(config, name, config.get("max_position_embeddings", int, 1024))
        names = replace(
            spec.names,
            embedding="shared",
            embedding_norm=f"{name}.layernorm_embedding",
            final_norm=None,
            logit_bias="final_logits_bias",
            aliases=SHARED_EMBEDDINGS,
            zeros=("final_logits_bias",),
        )
        scale = spec.hidden_size**0.5 if scaled else 1.0
        return replace(spec, names=names, post_norm=True, first_position=2, embedding_scale=scale)

    return _joined(stack("encoder"), stack("decoder"))


def whisper(config: Settings) -> ModelSpec:
    encoder = _stack(config, "encoder", config.get("max_source_positions", int, 1500))
    decoder = _stack(config, "decoder", config.get("max_target_positions", int, 448))
    names = replace(
        decoder.names, aliases=(("proj_out.weight", "lm_head.weight"),), zeros=("k_proj.bias",)
    )
    return _joined(
        replace(
            encoder,
            names=replace(encoder.names, convolutions=("encoder.conv1", "encoder.conv2")),
            features=config.get("num_mel_bins", int, 80),
        ),
        replace(decoder, names=names, tied=config.get("tie_word_embeddings", bool, True)),
    )


def _joined(encoder: ModelSpec, decoder: ModelSpec) -> ModelSpec:
    if encoder.query_heads != decoder.query_heads:  # the encoder works in the decoder's KV blocks
        raise ConfigError(
            f"config.json: encoder_attention_heads {encoder.query_heads} must equal "
            f"decoder_attention_heads {decoder.query_heads}"
        )
    return replace(decoder, names=replace(decoder.names, cross=_CROSS), encoder=encoder)


def _stack(config: Settings, name: str, max_positions: int) -> ModelSpec:
    config.require("activation_function", *_ACTIVATIONS)
    hidden_size, heads = config.get("d_model", int), config.get(f"{name}_attention_heads", int)
    *qkv, out = (f"self_attn.{part}" for part in _PROJECTIONS)
    names = Names(
        prefix="model.",
        embedding=f"{name}.embed_tokens",
        positions=f"{name}.embed_positions",
        final_norm=f"{name}.layer_norm",
        layer=f"{name}.layers.{{}}.",
        attention_norm="self_attn_layer_norm",
        qkv=tuple(qkv),
        qk_norms=None,
        attention_out=out,
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
        derived=("coder.version",),
    )
    return ModelSpec(
        names=names,
        dtype=config.dtype,
        vocab_size=config.get("vocab_size", int),
        hidden_size=hidden_size,
        inner_size=config.get(f"{name}_ffn_dim", int),
        query_heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        windows=(0,) * config.get(f"{name}_layers", int),
        max_positions=max_positions,
        rope=None,
        norm_eps=1e-5,
        tied=True,
        layer_norm=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        activation=_ACTIVATIONS[config.get("activation_function", str, "gelu")],
    )
