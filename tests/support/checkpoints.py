"""Tiny random checkpoints, written by transformers, with a byte-level tokenizer."""

import json
from copy import deepcopy

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<|turn|>"]
VOCAB = 259
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{{ mood }}{% endif %}"
)
_SMALL = {
    "vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512,
}  # fmt: skip
_T5 = {
    "vocab_size": VOCAB, "d_model": 96, "d_kv": 32, "d_ff": 160, "num_heads": 4, "num_layers": 2,
    "num_decoder_layers": 3, "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 40, "decoder_start_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
_BART = {
    "vocab_size": VOCAB, "d_model": 96, "encoder_layers": 1, "decoder_layers": 2,
    "encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 160, "decoder_start_token_id": 2, "pad_token_id": 0, "bos_token_id": 0,
    "eos_token_id": 1, "forced_eos_token_id": None,
}  # fmt: skip
_TRAINED = {"rope_theta": 250000.0, "original_max_position_embeddings": 64}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0, "rope_theta": 250000.0},
    "llama3": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        **_TRAINED,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, **_TRAINED},
}  # fmt: skip
_WIDE = {
    "vocab_size": 9000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 3,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 4096,
}  # fmt: skip
_GEMMA = _SMALL | {
    "num_hidden_layers": 3, "head_dim": 32, "query_pre_attn_scalar": 200, "sliding_window": 20,
    "sliding_window_pattern": 2, "final_logit_softcapping": 8.0, "rope_theta": 250000.0,
    "rope_local_base_freq": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}  # fmt: skip
_TOWER = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 28, "patch_size": 14,
}  # fmt: skip
_PHI_TOKENS = {"pad_token_id": None, "eos_token_id": 1}
_PHI = _SMALL | _PHI_TOKENS | {"partial_rotary_factor": 0.75}
_LONGROPE = {
    "rope_type": "longrope", "rope_theta": 2000.0, "short_factor": [1, 1.1, 1.3, 1.5, 2, 2.5],
    "long_factor": [1.2, 2, 3, 5, 7, 9],
}  # fmt: skip
_DELTA_NET = _SMALL | {
    "num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 32, "linear_value_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
}  # fmt: skip
_SHARED_EXPERT = {
    "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}  # fmt: skip
# transformers 5.17 takes `time_step_min`, which is meant for initialization, as a limit on dt.
_MAMBA = {key: value for key, value in _SMALL.items() if key != "num_hidden_layers"} | {
    "head_dim": 16, "mamba_num_heads": 16, "mamba_head_dim": 16, "ssm_state_size": 32,
    "n_groups": 4, "chunk_size": 32, "time_step_min": 1e-9, "pad_token_id": None,
}  # fmt: skip
_NEMOTRON_EXPERTS = {
    "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5,
}  # fmt: skip
_WIDE_DELTA_NET = _WIDE | {
    "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8,
}  # fmt: skip
_WIDE_EXPERTS = {
    "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}  # fmt: skip
_DEEPSEEK_EXPERTS = {
    "num_hidden_layers": 3, "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4,
    "topk_group": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.8,
}  # fmt: skip
LATENT = _SMALL | _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 6, "q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16, "v_head_dim": 32,
}  # fmt: skip
_DEEPSEEK_YARN = ROPES["yarn"] | {"mscale": 1.3, "mscale_all_dim": 0.8}
# With their real attention, in two layers of few and narrow experts.
_REAL_WIDTH = {
    "vocab_size": 9000, "num_hidden_layers": 2, "intermediate_size": 1024, "num_experts_per_tok": 4,
    "max_position_embeddings": 4096,
}  # fmt: skip
_FEW_EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 256}
_YARN = ROPES["yarn"] | {"original_max_position_embeddings": 16, "factor": 32.0}
MINISTRAL_ROPE = _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
_FEW_TOKENS = {"vocab_size": 9000, "num_hidden_layers": 2}
FAMILIES = {
    "llama": lambda: hf.LlamaConfig(**_SMALL),
    "llama-tied": lambda: hf.LlamaConfig(
        **_SMALL, tie_word_embeddings=True, attention_bias=True, mlp_bias=True
    ),
    "mistral": lambda: hf.MistralConfig(**_SMALL, sliding_window=24),
    "qwen2": lambda: hf.Qwen2Config(
        **_SMALL, use_sliding_window=True, sliding_window=20, max_window_layers=1
    ),
    "qwen3": lambda: hf.Qwen3Config(**_SMALL, head_dim=32),
    "mixtral": lambda: hf.MixtralConfig(**_SMALL, num_local_experts=4, sliding_window=24),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(
        **_SMALL | {"num_hidden_layers": 3}, head_dim=32, num_experts=6, num_experts_per_tok=3,
        moe_intermediate_size=40, mlp_only_layers=[1], norm_topk_prob=True,
    ),
    "qwen3-moe-sparse": lambda: hf.Qwen3MoeConfig(
        **_SMALL, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=32,
        decoder_sparse_step=2, use_sliding_window=True, sliding_window=20,
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(**deepcopy(_GEMMA)),
    "gemma3-multimodal": lambda: hf.Gemma3Config(
        text_config=deepcopy(_GEMMA) | {"final_logit_softcapping": None}, vision_config=_TOWER,
        mm_tokens_per_image=4,
    ),
    "gemma3-34-layers": lambda: hf.Gemma3TextConfig(
        **_SMALL | {"num_hidden_layers": 34, "max_position_embeddings": 8200}, head_dim=32,
        sliding_window=1024,
    ),
    "gpt-oss": lambda: hf.GptOssConfig(
        **_SMALL | {"num_hidden_layers": 3, "intermediate_size": 192}, head_dim=32,
        sliding_window=20, num_local_experts=5, num_experts_per_tok=2,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "ministral3": lambda: hf.Ministral3Config(
        **_SMALL, head_dim=32, rope_parameters=dict(MINISTRAL_ROPE), pad_token_id=None
    ),
    "muse-glimmer": lambda: hf.MuseGlimmerConfig(
        text_config=_SMALL | {"num_hidden_layers": 3, "head_dim": 32, "sliding_window": 20},
        vision_config=_TOWER, out_hidden_size=64, projector_hidden_size=16,
    ),
    "phi3": lambda: hf.Phi3Config(**_PHI, sliding_window=24),
    "phi3-long": lambda: hf.Phi3Config(
        **_PHI, original_max_position_embeddings=64, rope_parameters=dict(_LONGROPE)
    ),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**deepcopy(_DELTA_NET)),
    "qwen3.5-moe": lambda: hf.Qwen3_5MoeTextConfig(**deepcopy(_DELTA_NET), **_SHARED_EXPERT),
    "qwen3-next": lambda: hf.Qwen3NextConfig(
        **deepcopy(_DELTA_NET), **_SHARED_EXPERT, mlp_only_layers=[2]
    ),
    "nemotron-h": lambda: hf.NemotronHConfig(**_MAMBA, hybrid_override_pattern="M-M*M-"),
    "nemotron-h-moe": lambda: hf.NemotronHConfig(
        **_MAMBA, **_NEMOTRON_EXPERTS, hybrid_override_pattern="MEME*E"
    ),
    "deepseek-v3": lambda: hf.DeepseekV3Config(
        **LATENT, first_k_dense_replace=1, rope_parameters=dict(_DEEPSEEK_YARN)
    ),
    "deepseek-v3-plain": lambda: hf.DeepseekV3Config(
        **LATENT | {"q_lora_rank": None}, first_k_dense_replace=0, rope_interleave=False,
        n_shared_experts=2, norm_topk_prob=False,
    ),
    "glm4-moe-lite": lambda: hf.Glm4MoeLiteConfig(
        **LATENT | {"n_group": 1, "topk_group": 1}, attention_bias=True,
        mlp_layer_types=["sparse", "dense", "sparse"],
    ),
    "glm4-moe": lambda: hf.Glm4MoeConfig(
        **_SMALL | _DEEPSEEK_EXPERTS, head_dim=32, attention_bias=True, use_qk_norm=True
    ),
    "minimax-m2": lambda: hf.MiniMaxM2Config(
        **_SMALL, head_dim=32, num_local_experts=6, num_experts_per_tok=2, bos_token_id=0,
        eos_token_id=1, rope_parameters={"rope_theta": 5000.0, "partial_rotary_factor": 0.5},
    ),
    "gpt2": lambda: hf.GPT2Config(vocab_size=VOCAB, n_embd=96, n_layer=2, n_head=4),
    # For pipelines: stages with different layer groups, and a head that only the embedding stores.
    "deep": lambda: hf.Qwen2Config(
        **_SMALL | {"num_hidden_layers": 5}, tie_word_embeddings=True, use_sliding_window=True,
        sliding_window=20, max_window_layers=3,
    ),
    # Wide enough for the GPU's tiles and splits to be those of a real model.
    "wide": lambda: hf.Qwen3Config(**_WIDE),
    "wide-moe": lambda: hf.Qwen3MoeConfig(
        **_WIDE, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=192,
        norm_topk_prob=True,
    ),
    "wide-gemma3": lambda: hf.Gemma3TextConfig(
        **_WIDE | {"num_attention_heads": 8}, sliding_window=512, sliding_window_pattern=2,
        query_pre_attn_scalar=2048,
    ),
    "wide-phi3": lambda: hf.Phi3Config(
        **_WIDE | _PHI_TOKENS | {"hidden_size": 768, "num_attention_heads": 8},
        partial_rotary_factor=0.75, sliding_window=2047,
    ),
    "wide-gpt-oss": lambda: hf.GptOssConfig(**_FEW_TOKENS, num_local_experts=5),
    "wide-ministral3": lambda: hf.Ministral3Config(
        **_FEW_TOKENS, hidden_size=3072, intermediate_size=9216, max_position_embeddings=8192,
        rope_parameters=MINISTRAL_ROPE | {"original_max_position_embeddings": 256},
    ),
    "wide-muse-glimmer": lambda: hf.MuseGlimmerConfig(
        text_config=_FEW_TOKENS | {"intermediate_size": 2048}, vision_config=_TOWER,
        out_hidden_size=64, projector_hidden_size=16,
    ),
    "wide-qwen3.5": lambda: hf.Qwen3_5TextConfig(**_WIDE_DELTA_NET),
    "wide-qwen3.5-moe": lambda: hf.Qwen3_5MoeTextConfig(**_WIDE_DELTA_NET, **_WIDE_EXPERTS),
    "wide-qwen3-next": lambda: hf.Qwen3NextConfig(**_WIDE_DELTA_NET, **_WIDE_EXPERTS),
    "wide-nemotron-h": lambda: hf.NemotronHConfig(
        **_WIDE | {"num_hidden_layers": 6}, hybrid_override_pattern="MEM*M-", mamba_num_heads=16,
        n_groups=2, n_routed_experts=32, num_experts_per_tok=4, moe_intermediate_size=192,
        moe_shared_expert_intermediate_size=384, time_step_min=1e-9, chunk_size=64,
    ),
    "wide-glm4-moe-lite": lambda: hf.Glm4MoeLiteConfig(**_REAL_WIDTH, **_FEW_EXPERTS),
    "wide-deepseek-v3": lambda: hf.DeepseekV3Config(  # the heads of one rank at tp 8
        **_REAL_WIDTH, **_FEW_EXPERTS, num_attention_heads=16, num_key_value_heads=16, n_group=4,
        topk_group=3, first_k_dense_replace=1,
    ),
    "wide-glm4-moe": lambda: hf.Glm4MoeConfig(  # at tp 4
        **_REAL_WIDTH, **_FEW_EXPERTS, num_attention_heads=24, num_key_value_heads=2, head_dim=128,
        attention_bias=True,
    ),
    "wide-minimax-m2": lambda: hf.MiniMaxM2Config(
        **_REAL_WIDTH | {"intermediate_size": 256}, num_local_experts=8, bos_token_id=0,
        eos_token_id=1, rope_parameters={"rope_theta": 5e6, "partial_rotary_factor": 0.5},
    ),
    "t5": lambda: hf.T5Config(**_T5),
    "flan-t5": lambda: hf.T5Config(
        **_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ),
    "bart": lambda: hf.BartConfig(**_BART, max_position_embeddings=256, scale_embedding=True),
    "whisper": lambda: hf.WhisperConfig(
        **_BART, num_mel_bins=8, max_source_positions=75, max_target_positions=64,
        begin_suppress_tokens=None,
    ),
} | {
    f"rope-{kind}": lambda rope=rope: hf.LlamaConfig(**_SMALL, rope_parameters=dict(rope))
    for kind, rope in ROPES.items()
}  # fmt: skip


def write(name, folder, seed=0):
    config = FAMILIES[name]()
    config.bos_token_id, config.eos_token_id = 0, 1
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class(config).from_config(config)
        width = getattr(config, "text_config", config).hidden_size
        if name == "flan-t5":
            model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        # Large weights, and norms and biases that differ: or a swapped one would go unnoticed.
        for key, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.5 / width**0.5)
            else:
                parameter.normal_(0 if key.endswith("bias") else 1, 0.2)
            if key.endswith(("sinks", "_proj_bias")):  # some reach gpt-oss's clamp
                parameter.normal_(0, 3 if key.endswith(("sinks", "up_proj_bias")) else 0.2)
        if config.is_encoder_decoder:
            _sharpen(model)
        lengthen_memory(model)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "llama" else "1GB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def auto_class(config):
    if config.model_type == "whisper":
        return hf.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return hf.AutoModelForSeq2SeqLM
    is_causal_lm = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    return hf.AutoModelForCausalLM if is_causal_lm else hf.AutoModelForImageTextToText


def load(folder, **options):
    """The model of a folder, in the class that has its output head."""
    return auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def _sharpen(model):
    """So that a wrong bias shows, and T5's unscaled attention does not amplify rounding."""
    for key, tensor in model.state_dict().items():
        if key.endswith(("relative_attention_bias.weight", "final_logits_bias")):
            tensor.normal_(0, 1)
        elif key.endswith(".q.weight"):
            tensor /= 6


def lengthen_memory(model):
    """Let recurrent states last for tens to hundreds of tokens, so that a stale one shows."""
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-6, -3)
        elif key.endswith("conv1d.weight"):
            tensor.normal_(0, 0.5)
        elif key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2)


def byte_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def edit_json(path, drop=(), **entries):
    content = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | entries))
