"""Opens a checkpoint without its weights: describes its model, and checks the settings for it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenloom.engine.config import Config, expects_loras, speculation_of
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.models.families.eagle3 import eagle3
from tokenloom.engine.models.files.folders import (
    NESTED_FILES,
    PICKLED_WEIGHTS,
    SMALL_FILES,
    WHOLE_WEIGHTS,
    fetch_metadata,
    fetch_weights,
    find_folder,
    hub_commit,
    safetensors_in,
)
from tokenloom.engine.models.files.pooling_files import read_pooling_model
from tokenloom.engine.models.files.weight_files import WeightFile
from tokenloom.engine.models.hf_config import HFConfig, OverriddenEntries, read_json
from tokenloom.engine.models.quantization.config import Quantization, read_quantization
from tokenloom.engine.models.registry import UnknownArchitectureError, read_spec
from tokenloom.engine.models.specs.layers import LatentAttentionSpec
from tokenloom.engine.models.specs.model import DraftHeadSpec, ModelSpec
from tokenloom.engine.models.specs.pooling import PoolingSpec
from tokenloom.engine.models.transformers_backend.spec import TransformersSpec

# The files that tokenizers, chat templates, media processors and pooling are built from.
_FRONT_END_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt",
    "*.model", "tekken.json", "chat_template.*",
    "*processor_config.json", "modules.json", *NESTED_FILES,
    "config_sentence_transformers.json", "sentence_bert_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    """A model's files and its spec. Opening one fetches no weights, so a wrong one fails early.

    It can be sent to other processes, which then read no config.json and use the same hub commit.
    """

    config: Config
    folder: Path
    spec: ModelSpec
    generation: dict[str, Any]  # generation_config.json, or config.json without one
    quantization: Quantization | None = None  # how its weights are stored, if not as floats
    tokenizer_source: Path | None = None  # the folder of the `tokenizer` setting
    draft: "Checkpoint | None" = None  # that of a draft model, or of an EAGLE-3 head
    opened: Sequence[WeightFile] | None = None  # read in place of the folder's weight files
    pooling: PoolingSpec | None = None  # None for a model that generates

    @classmethod
    def open(cls, config: Config, weights_only: bool = False) -> "Checkpoint":
        """Fetch and check everything but the weights.

        With `weights_only`, as for a draft model or an update, no tokenizer is looked for, and the
        weights will be converted to the format that `config` asks for.
        """
        folder = fetch_metadata(config.model, config.revision)
        stored = read_json(folder / "config.json")
        entries = OverriddenEntries(stored, config.hf_overrides or {})
        given, tokenizer, pooled = _find_quantization(entries, folder), None, None
        if not weights_only:
            tokenizer = fetch_metadata(config.tokenizer, None) if config.tokenizer else None
            pooled = read_pooling_model(config, HFConfig(entries), folder, tokenizer or folder)
        spec, pooling = pooled or (_describe(config, stored, entries), None)
        quantization = read_quantization(given) if given else None
        if quantization and config.quantization:
            quantization = quantization.with_fp8_inputs()
        _check_settings(config, spec)
        if config.deterministic:
            _check_deterministic(config, spec, pooling)
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else dict(entries)
        for name in "eos_token_id", *["decoder_start_token_id"] * bool(spec.encoder):
            if generation.get(name) is None or name in entries.overridden:
                generation[name] = entries.get(name)
        if spec.vision is None:
            entries.get("language_model_only")  # It asks for what happens anyway.
        if not isinstance(spec, TransformersSpec):  # whose overrides transformers reads
            entries.check_all_read()
        spec, draft = (spec, None) if weights_only else _open_drafter(config, spec)
        generation = {} if pooling else generation
        return cls(config, folder, spec, generation, quantization, tokenizer, draft, None, pooling)

    def on_this_node(self) -> "Checkpoint":
        """Find the same folders here, which for a hub model means fetching the same commit."""
        config, tokenizer = self.config, self.tokenizer_source
        if config.tokenizer and tokenizer:
            commit = hub_commit(config.tokenizer, tokenizer)
            tokenizer = fetch_metadata(config.tokenizer, commit)
        folder = fetch_metadata(config.model, self.revision)
        return replace(self, folder=folder, tokenizer_source=tokenizer)

    @property
    def revision(self) -> str | None:
        """The commit that a hub model's revision stood for when it was opened."""
        return hub_commit(self.config.model, self.folder) or self.config.revision

    def tokenizer_folder(self) -> Path:
        """Return the folder that the tokenizer is read from."""
        return self.tokenizer_source or self.folder

    def front_end_files(self) -> dict[str, Path]:
        """Return the files that the front end reads, by names that are the same on every node."""
        folders = {"model": self.folder, "tokenizer": self.tokenizer_source}
        files = {
            f"{role}/{path.relative_to(folder)}": path
            for role, folder in folders.items()
            if folder
            for pattern in _FRONT_END_FILES
            for path in folder.glob(pattern)
            if path.is_file()
        }
        if os.path.isfile(template := os.path.expanduser(self.config.chat_template or "")):
            files["chat_template"] = Path(template)
        return dict(sorted(files.items()))

    @property
    def fp8_use(self) -> str | None:
        """The setting that needs FP8 hardware, in words, or None."""
        uses = {
            "quantization 'fp8'": self.config.quantization == "fp8" and not self.quantization,
            "kv_cache_dtype 'fp8'": self.config.kv_cache_dtype == "fp8",
        }
        return next((name for name, used in uses.items() if used), None)

    def weight_files(self) -> Sequence[Path | WeightFile]:
        """Return the weight files, downloaded if need be. Only the first call asks the hub."""
        if self.config.load_format == "dummy":
            return []
        return self.opened or self._weight_files

    @cached_property
    def _weight_files(self) -> list[Path]:
        try:
            return safetensors_in(fetch_weights(self.config.model, self.revision, self.folder))
        except ConfigError:
            if isinstance(self.spec, DraftHeadSpec):
                folder = find_folder(self.config.model, self.revision, [PICKLED_WEIGHTS])
                if (folder / PICKLED_WEIGHTS).is_file():
                    return [folder / PICKLED_WEIGHTS]
                raise ConfigError(
                    f"{folder} has neither {WHOLE_WEIGHTS} nor {PICKLED_WEIGHTS}"
                ) from None
            raise


def _describe(config: Config, stored: dict[str, Any], entries: OverriddenEntries) -> ModelSpec:
    """Describe the model by its family, or else for the transformers back end."""
    if config.model_impl != "transformers":
        try:
            return read_spec(HFConfig(entries))
        except UnknownArchitectureError:
            if config.model_impl == "native":
                raise
    from tokenloom.engine.models.transformers_backend.inspection import describe

    return describe(stored, config.hf_overrides or {}, config.max_model_len)


def _open_drafter(config: Config, spec: ModelSpec) -> tuple[ModelSpec, Checkpoint | None]:
    """Return the spec with any draft head, and the checkpoint that speculation names, if any."""
    speculation = speculation_of(config)
    if speculation and speculation.method == "mtp":
        return replace(spec, draft_head=_own_head(spec)), None
    if not (speculation and speculation.model):
        return spec, None
    shared = {"tp": config.tp, "load_format": config.load_format}
    own = Config(speculation.model, revision=speculation.revision, **shared)
    if speculation.method == "draft_model":
        return spec, _open_draft_model(own)
    try:
        folder = find_folder(own.model, own.revision, SMALL_FILES)
        entries = OverriddenEntries(read_json(folder / "config.json"), {})
        head = eagle3(HFConfig(entries), spec)
        _check_settings(own, head)
        given = _find_quantization(entries, folder)
        draft = Checkpoint(own, folder, head, {}, read_quantization(given) if given else None)
    except ConfigError as error:
        raise ConfigError(f"the EAGLE-3 head {own.model!r}: {error}") from None
    return replace(spec, draft_head=head), draft


def _own_head(spec: ModelSpec) -> DraftHeadSpec:
    if spec.mtp is None:
        raise ConfigError(
            "mtp speculation needs a model with a head for multi-token prediction, and config.json "
            "describes none that is supported; use eagle3, draft_model or ngram speculation"
        )
    if spec.mtp.recurrences or not spec.mtp.layers[0].mixer:
        raise ConfigError(
            "mtp speculation needs a head that starts with attention and has no recurrent layer; "
            "use eagle3, draft_model or ngram speculation"
        )
    return spec.mtp


def _open_draft_model(config: Config) -> Checkpoint:
    try:
        draft = Checkpoint.open(config, weights_only=True)
        if "draft_vocab_size" in read_json(draft.folder / "config.json"):
            raise ConfigError("it is an EAGLE-3 head, not a whole model; use the method eagle3")
        if draft.spec.recurrences:
            raise ConfigError(
                "it has recurrent layers, whose state cannot be wound back over rejected drafts; "
                "use a draft model with attention alone, or ngram speculation"
            )
        if isinstance(draft.spec, TransformersSpec):
            raise ConfigError("it needs the transformers back end, which runs only the target")
        return draft
    except ConfigError as error:
        raise ConfigError(f"the draft model: {error}") from None


def _find_quantization(entries: OverriddenEntries, folder: Path) -> Any:
    """Find the quantization config, wherever tools write it. An override wins, even a null one."""
    name = "quantization_config"
    unmarked = dict(entries)  # reading a copy marks no override as read
    if (given := entries.get(name)) or name in entries.overridden:
        return given
    if isinstance(text := unmarked.get("text_config"), dict) and text.get(name):
        return text[name]
    if isinstance(old := unmarked.get("compression_config"), dict) and "quant_method" in old:
        return old
    path = folder / "hf_quant_config.json"
    return read_json(path) | {"quant_method": "modelopt"} if path.exists() else None


def _check_settings(config: Config, spec: ModelSpec) -> None:
    """Refuse a model that the engine cannot run, or cannot run with these settings."""
    if not spec.attentions:
        raise ConfigError("config.json: a model without any attention layer is not supported")
    if (config.max_model_len or 0) > spec.max_positions:
        raise ConfigError(
            f"max_model_len {config.max_model_len} is above the model's {spec.max_positions}; "
            "to go past it, give RoPE scaling or max_position_embeddings in hf_overrides"
        )
    if config.tp > (heads := min(one.query_heads for one in spec.attentions)):
        raise ConfigError(f"tp {config.tp} is above the model's {heads} query heads")
    if config.tp > (heads := min((one.key_heads for one in spec.recurrences), default=config.tp)):
        raise ConfigError(
            f"tp {config.tp} is above the {heads} key heads or groups of the model's recurrent "
            "layers; use pp for more devices"
        )
    if config.pp > spec.num_layers:
        raise ConfigError(f"pp {config.pp} is above the model's {spec.num_layers} layers")
    spec.layers_by_stage(config.pp)  # it refuses a model that cannot be divided so
    if config.dtype == "float16" and spec.overflows_float16:
        raise ConfigError("this model's activations overflow float16: set dtype to bfloat16")
    if config.kv_cache_dtype == "fp8" and isinstance(spec.attentions[0], LatentAttentionSpec):
        raise ConfigError(
            "kv_cache_dtype 'fp8' cannot go with latent attention: leave it at 'auto'"
        )
    odd_sizes = [one.head_dim for one in spec.attentions if one.head_dim % 16]
    if config.kv_cache_dtype == "fp8" and odd_sizes:
        raise ConfigError(
            f"kv_cache_dtype 'fp8' needs a head size that is a multiple of 16, not "
            f"{odd_sizes[0]}: leave it at 'auto'"
        )
    if config.max_encoder_tokens and not spec.encoder:
        raise ConfigError("max_encoder_tokens applies only to an encoder-decoder model")
    if config.prefixes and spec.encoder:
        raise ConfigError("prefixes cannot go with an encoder, whose input shapes all of the KV")
    if expects_loras(config) and spec.encoder:
        raise ConfigError("an encoder-decoder model takes no adapters: merge them into its weights")
    if isinstance(spec, TransformersSpec) and expects_loras(config):
        raise ConfigError(
            "the transformers back end takes no adapters: merge them into the weights"
        )
    speculation = speculation_of(config)
    method = speculation and speculation.method
    no_trees = spec.relative_bias or spec.recurrences
    refused = {
        "draft_model": spec.encoder,
        "lookahead": no_trees,
        "eagle3": spec.encoder or isinstance(spec, TransformersSpec),
    }
    if method and refused.get(method):
        raise ConfigError(f"{method} speculation cannot go with this model; ngram speculation can")


def _check_deterministic(config: Config, spec: ModelSpec, pooling: PoolingSpec | None) -> None:
    """Refuse what has no kernels whose results are independent of the batch."""
    speculation = speculation_of(config)
    uncovered = {
        "a pooling model": pooling,
        "the transformers back end": isinstance(spec, TransformersSpec),
        "an encoder-decoder model": spec.encoder,
        "a model with recurrent layers": spec.recurrences,
        "latent attention": isinstance(spec.attentions[0], LatentAttentionSpec),
        "lookahead speculation": speculation and speculation.lookahead,
    }
    for name in (name for name, used in uncovered.items() if used):
        other = ", or use another method" if name.endswith("speculation") else ""
        raise ConfigError(f"deterministic does not cover {name}: leave it unset{other}")
