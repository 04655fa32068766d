"""The flags of `vllm serve` that are not our own, as tables. docs/migrating.md explains them.

A flag passes if it cannot change an answer, is translated if we have it under another name, and is
otherwise refused with a way out. Names have underscores, and a dot leads into a JSON value.
"""

import json
from collections.abc import Callable
from typing import Any

from tokenloom.engine.errors import ConfigError, quoted

Flags = dict[str, Any]  # A value is a switch's bool, a text, a list of texts, or a decoded object.

RENAMED = {
    "q": "quantization",
    "sc": "speculation",
    "cc": "compilation_config",
    "ac": "attention_config",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "O": "optimization_level",
    "kv_cache_memory": "kv_cache_bytes",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_open_requests",
    "shutdown_timeout": "drain_timeout",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "spec_method": "speculation.method",
    "spec_model": "speculation.model",
    "spec_tokens": "speculation.num_speculative_tokens",
    "speculative_model": "speculation.model",
    "ngram_prompt_lookup_max": "speculation.prompt_lookup_max",
    "num_speculative_tokens": "speculation.num_speculative_tokens",
}
VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}

# These tune vLLM's own speed, memory or logs, or ask for what happens anyway.
NO_EFFECT = frozenset({
    "additional_config", "aggregate_engine_logging", "all2all_backend", "allow_credentials",
    "allow_deprecated_quantization", "allowed_headers", "allowed_methods", "api_server_count",
    "async_scheduling", "attention_backend", "attention_config", "chat_template_content_format",
    "code_revision", "collect_detailed_traces", "compilation_config", "cuda_graph_sizes",
    "cudagraph_capture_sizes", "data_parallel_backend", "data_parallel_size_local",
    "decode_context_parallel_size", "disable_access_log_for_endpoints", "disable_async_output_proc",
    "disable_cascade_attn", "disable_chunked_mm_input", "disable_custom_all_reduce",
    "disable_fastapi_docs", "disable_frontend_multiprocessing", "disable_hybrid_kv_cache_manager",
    "disable_log_requests", "disable_log_stats", "disable_mm_preprocessor_cache",
    "distributed_executor_backend", "enable_auto_tool_choice", "enable_chunked_prefill",
    "enable_dbo", "enable_ep_weight_filter", "enable_eplb", "enable_expert_parallel",
    "enable_flashinfer_autotune", "enable_log_requests", "enable_mfu_metrics",
    "enable_offline_docs", "enable_prompt_tokens_details", "enable_reasoning",
    "enable_request_id_headers", "enable_server_load_tracking", "enable_sleep_mode",
    "enable_tokenizer_info_endpoint", "enforce_eager", "eplb_config", "fully_sharded_loras",
    "gdn_prefill_backend", "guided_decoding_backend", "ignore_patterns", "kernel_config",
    "kv_cache_metrics", "kv_sharing_fast_prefill", "limit_mm_per_prompt", "linear_backend",
    "log_level", "long_prefill_token_threshold", "lora_dtype", "lora_extra_vocab_size",
    "mamba_backend", "mamba_block_size", "mamba_cache_dtype", "mamba_cache_mode",
    "mamba_ssm_cache_dtype", "max_cpu_loras", "max_cudagraph_capture_size", "max_log_len",
    "max_logprobs", "max_long_partial_prefills", "max_num_partial_prefills",
    "max_parallel_loading_workers", "max_seq_len_to_capture", "mm_encoder_attn_backend",
    "mm_encoder_tp_mode", "mm_processor_cache_gb", "mm_processor_cache_type",
    "model_loader_extra_config", "moe_backend", "ngram_prompt_lookup_min", "num_scheduler_steps",
    "optimization_level", "performance_mode", "preemption_mode", "prefix_caching_hash_algo",
    "safetensors_load_strategy", "scheduler_delay_factor", "scheduling_policy", "seed",
    "show_hidden_metrics_for_version", "skip_mm_profiling", "stream_interval", "swap_space",
    "tokenizer_pool_size", "trust_remote_code", "use_tqdm_on_load", "use_v2_block_manager",
    "uvicorn_log_level", "worker_use_ray",
})  # fmt: skip

_QUANTIZED = (
    "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "fbgemm_fp8",
    "mxfp4", "nvfp4", "modelopt", "modelopt_fp4", "modelopt_mixed", "None",
)  # fmt: skip
_REASONING_IN_TEMPLATE = (
    "deepseek_v3", "deepseek_v4", "deepseek_v41", "gemma4", "glm45", "glm47", "kimi_k2",
    "minimax_m2", "mistral", "muse_glimmer", "nemotron_v3", "openai_gptoss",
)  # fmt: skip
_SAFETENSORS = "safetensors", "fastsafetensors", "runai_streamer"
# Our value for each of vLLM's, in flags that we share. None leaves the flag out.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": dict.fromkeys(_SAFETENSORS),
    "max_model_len": {"auto": None, "-1": None},
    "model_impl": {"vllm": "native"},
    "quantization": dict.fromkeys(_QUANTIZED),  # The checkpoint names its own format.
    "reasoning_parser": dict.fromkeys(_REASONING_IN_TEMPLATE),
    "task": {"embedding": "embed", "classify": "score"},
    "tool_call_parser": {
        "qwen3_coder": "qwen3_xml",
        "glm45": "glm47",
        "deepseek_v31": "deepseek_v3",
        "deepseek_v4": "deepseek_v32",
        "deepseek_v41": "deepseek_v32",
        "llama4_json": "llama3_json",
    },
}
# Our flags for each value of vLLM's. They give way to flags that the user gave, and to later rows.
# Any other value is refused.
CHOICES: dict[str, dict[str | bool, Flags]] = {
    "runner": {"auto": {}, "generate": {"task": "generate"}, "pooling": {"task": "pooling"}},
    "convert": {"auto": {}, "none": {}, "embed": {"task": "embed"}, "classify": {"task": "score"}},
    "generation_config": {"auto": {}, "vllm": {"model_sampling_defaults": False}},
    "enable_lora": {True: {"max_loras": "8"}},
    "disable_uvicorn_access_log": {True: {"log_requests": False}},
    "tokenizer_mode": {"auto": {}, "hf": {}, "slow": {}},
    "config_format": {"auto": {}, "hf": {}},
    "logprobs_mode": {"raw_logprobs": {}},
    "response_role": {"assistant": {}},
    "data_parallel_size": {"1": {}},
    "nnodes": {"1": {}},
    "cpu_offload_gb": {"0": {}},
}

_CLUSTER = "deploy build_app on a Ray cluster (docs/cluster.md)"
_PROXY = "put a load balancer in front, which does that"
_HF_FILES = "leave it out to use the Hugging Face files, with --chat-template if they have none"
_DETECTED = "leave it out, and the format is detected from the chat template (docs/tools.md)"
# The way out of each flag that is refused.
REFUSED = {
    "calculate_kv_scales": "leave it out, and the checkpoint's scales apply, or 1 (docs/fp8.md)",
    "config_format": _HF_FILES,
    "convert": "see docs/pooling.md for the kinds of model that run",
    "cpu_offload_gb": "the weights must fit the GPUs; use --tp, --pp or a quantized checkpoint",
    "data_parallel_size": f"for several replicas, {_CLUSTER} with autoscaling; or use --tp",
    "disable_sliding_window": "to keep within the window, set --max-model-len to its size",
    "enable_force_include_usage": "give stream_options.include_usage in each request",
    "enable_log_outputs": "the log never holds text, so record it in the client",
    "enable_mm_embeds": "give media_features in a request (docs/media.md)",
    "enable_prompt_embeds": "give prompt_table in a request (docs/requests.md)",
    "enable_return_routed_experts": "give returns in a request (docs/rollouts.md)",
    "exclude_tools_when_tool_choice_none": "leave tools out of those requests",
    "generation_config": "give the entries of that file as --override-generation-config",
    "hf_config_path": "give the entries that differ as --hf-overrides",
    "kv_events_config": f"to route by prefix, {_CLUSTER} with router: prefix",
    "kv_offloading_size": "give --host-cache-bytes, which is for each rank",
    "kv_transfer_config": f"to offload KV, give --host-cache-bytes; to move it, {_CLUSTER}",
    "logprobs_mode": "give logprobs_mode in each request",
    "media_io_kwargs": "give preprocess with each item of media (docs/media.md)",
    "middleware": _PROXY,
    "mm_processor_kwargs": "give preprocess with each item of media (docs/media.md)",
    "nnodes": f"for several nodes, {_CLUSTER}",
    "num_gpu_blocks_override": "give --kv-cache-tokens",
    "override_pooler_config": "the model's own files choose its pooling (docs/pooling.md)",
    "pooler_config": "the model's own files choose its pooling (docs/pooling.md)",
    "reasoning_parser_plugin": _DETECTED,
    "response_role": "the role is always assistant",
    "return_tokens_as_token_ids": "give that field in each request",
    "root_path": f"{_CLUSTER} with a route_prefix",
    "runner": "a draft model belongs in --speculation",
    "skip_tokenizer_init": "leave it out, and give --tokenizer if the checkpoint has none",
    "ssl_ca_certs": _PROXY,
    "ssl_certfile": _PROXY,
    "ssl_keyfile": _PROXY,
    "tokenizer_mode": _HF_FILES,
    "tool_parser_plugin": _DETECTED,
    "tool_server": "the client runs the tools",
    "uds": "give --host and --port",
    "worker_extension_cls": "to change the weights, call update_weights (docs/control.md)",
}

# Of the flags above, these take no value and these take a list. Any other takes one.
SWITCH_PREFIXES = "enable_", "disable_", "use_", "skip_"
SWITCHES = frozenset({
    "aggregate_engine_logging", "allow_credentials", "allow_deprecated_quantization",
    "async_scheduling", "calculate_kv_scales", "enforce_eager",
    "exclude_tools_when_tool_choice_none", "fully_sharded_loras", "kv_cache_metrics",
    "kv_sharing_fast_prefill", "language_model_only", "return_tokens_as_token_ids",
    "trust_remote_code", "worker_use_ray",
})  # fmt: skip
NOT_SWITCHES = frozenset({"disable_access_log_for_endpoints"})
LISTS = frozenset({
    "allowed_origins", "api_key", "collect_detailed_traces", "cuda_graph_sizes",
    "cudagraph_capture_sizes", "ignore_patterns", "lora_modules", "media_folders", "media_hosts",
})  # fmt: skip

_DRAFT_TUNING = (
    "attention_backend", "disable_padded_drafter_batch", "draft_tensor_parallel_size",
    "enforce_eager", "max_model_len", "moe_backend", "prompt_lookup_min",
)  # fmt: skip
_QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def json_object(name: str, value: Any) -> dict[str, Any]:
    """Return a flag's value as an object, decoded from JSON if it is text."""
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigError(f"{as_flag(name)} must be JSON: {error}") from None
    if not isinstance(decoded, dict):
        raise ConfigError(f"{as_flag(name)} must be a JSON object, not {quoted(decoded)}")
    return decoded


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _speculation(value: Any, flags: Flags) -> Flags:
    """Name the method as we do, also where vLLM infers it, and drop what only tunes vLLM."""
    options = {k: v for k, v in json_object("speculation", value).items() if k not in _DRAFT_TUNING}
    model = str(options.get("model", "")).lower()
    if model in ("ngram", "[ngram]"):
        del options["model"]
        options.setdefault("method", "ngram")
    elif model:
        options.setdefault("method", "eagle3" if "eagle3" in model else "draft_model")
    if str(options.get("method")).endswith("_mtp"):
        options["method"] = "mtp"
    return {"speculation": options}


def _hf_overrides(value: Any, flags: Flags) -> Flags:
    """vLLM needs overrides to run Qwen3-Reranker, and to let an embedder take `dimensions`."""
    given = json_object("hf_overrides", value)
    reranks = all(given.get(name) == entry for name, entry in _QWEN3_RERANKER.items())
    dropped = {"is_matryoshka", "matryoshka_dimensions", *(_QWEN3_RERANKER if reranks else ())}
    kept = {name: entry for name, entry in given.items() if name not in dropped}
    return {"hf_overrides": kept or None} | ({"task": "score"} if reranks else {})


def _language_model_only(on: Any, flags: Flags) -> Flags:
    overrides = _hf_overrides(flags.get("hf_overrides", {}), flags)["hf_overrides"] or {}
    return {"hf_overrides": overrides | {"language_model_only": True}} if on else {}


def _lora_modules(modules: list[Any], flags: Flags) -> Flags:
    loras = json_object("loras", flags.get("loras", {}))
    for module in modules:
        if isinstance(module, str) and not module.startswith("{"):
            name, _, path = module.partition("=")
        else:
            name, path = (json_object("lora_modules", module).get(k, "") for k in ("name", "path"))
        if not (isinstance(name, str) and name and path):
            expected = 'NAME=PATH or {"name": NAME, "path": PATH}'
            raise ConfigError(f"each of --lora-modules must be {expected}, not {quoted(module)}")
        loras[name] = path
    return {"loras": loras}


def _api_key(keys: list[Any], flags: Flags) -> Flags:
    if len(keys) > 1:
        raise ConfigError("--api-key takes one key: for several, list them in --tenants FILE")
    return {"api_key": keys[0]}


def _allowed_origins(origins: list[Any], flags: Flags) -> Flags:
    """vLLM takes a JSON list, and we take commas."""
    texts = (text.strip("[]") if text.startswith("[") else text for text in map(str, origins))
    return {"allowed_origins": ",".join(texts).replace('"', "")}


def _tokenizer_revision(revision: Any, flags: Flags) -> Flags:
    if revision != flags.get("revision", "main") or "tokenizer" in flags:
        raise ConfigError(
            "--tokenizer-revision is not supported unless it equals --revision: download that "
            "tokenizer, and give its folder as --tokenizer"
        )
    return {}


def _structured_outputs(value: Any, flags: Flags) -> Flags:
    options = json_object("structured_outputs_config", value)
    for name in options.keys() - {"backend", "reasoning_parser"}:
        message = f"{quoted(name)} in --structured-outputs-config is not supported: leave it out"
        raise ConfigError(message)
    return {name: entry for name, entry in options.items() if name != "backend"}


def _kv_cache_bytes(size: Any, flags: Flags) -> Flags:
    """Lines for vLLM often have both of these, and there the size wins."""
    return {"kv_cache_bytes": size, "gpu_memory_utilization": None}


# Each takes its flag's value and all the flags, and returns ours. None leaves a flag out.
TRANSLATIONS: dict[str, Callable[[Any, Flags], Flags]] = {
    "allowed_origins": _allowed_origins,
    "api_key": _api_key,
    "hf_overrides": _hf_overrides,
    "kv_cache_bytes": _kv_cache_bytes,
    "language_model_only": _language_model_only,
    "lora_modules": _lora_modules,
    "media_folders": lambda folders, _: {"media_folders": ",".join(map(str, folders))},
    "media_hosts": lambda hosts, _: {"media_hosts": ",".join(map(str, hosts))},
    "speculation": _speculation,
    "structured_outputs_config": _structured_outputs,
    "tokenizer_revision": _tokenizer_revision,
}
NAMES = frozenset({*VARIABLES, *NO_EFFECT, *CHOICES, *REFUSED, *TRANSLATIONS})


def is_switch(name: str) -> bool:
    return name in SWITCHES or (name.startswith(SWITCH_PREFIXES) and name not in NOT_SWITCHES)


def translated(given: Flags) -> tuple[Flags, dict[str, str], list[str]]:
    """Return our own flags, the environment variables to set, and the flags without an effect."""
    flags = {name: value for name, value in given.items() if name not in NAMES}
    implied: Flags = {}
    for name in given.keys() & (CHOICES.keys() | REFUSED.keys()):
        value = given[name]
        known = isinstance(value, str | bool) and value in CHOICES.get(name, ())
        if value is not False and not known:
            shown = f"{as_flag(name)} {quoted(value)}" if name in CHOICES else as_flag(name)
            raise ConfigError(f"vLLM's {shown} is not supported: {REFUSED[name]}")
    for name, choices in CHOICES.items():
        implied |= choices.get(given.get(name, False), {})
    for name, translate in TRANSLATIONS.items():
        flags |= translate(given[name], given) if name in given else {}
    for name, values in VALUES.items():
        if isinstance(value := flags.get(name), str):
            flags[name] = values.get(value, value)
    return (
        {name: value for name, value in (implied | flags).items() if value is not None},
        {variable: str(given[name]) for name, variable in VARIABLES.items() if name in given},
        [as_flag(name) for name in given if name in NO_EFFECT],
    )
