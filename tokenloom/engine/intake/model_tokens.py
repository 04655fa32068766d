"""The tokens that generation_config.json names: to start with, to force, and to suppress."""

from typing import Any

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.request import Request
from tokenloom.engine.validation import token_array


def model_tokens(checkpoint: Checkpoint, name: str) -> list[int]:
    """An entry that is one id, a list of them, or missing."""
    return _ids(checkpoint, name, checkpoint.generation.get(name))


def decoder_opening(checkpoint: Checkpoint) -> dict[int, int]:
    """By place, how the decoder begins if the caller gives it nothing. Gaps are its own choice."""
    generation = checkpoint.generation
    starts = [model_tokens(checkpoint, f"{name}_token_id") for name in ("decoder_start", "bos")]
    if not any(starts):
        raise ConfigError("generation_config.json and config.json lack decoder_start_token_id")
    opening = {0: (starts[0] or starts[1])[0]}
    pairs = generation.get("forced_decoder_ids") or []
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        if not (isinstance(pair, list) and len(pair) == 2 and pair[0] in range(1, 1 << 20)):
            raise ConfigError(
                "generation_config.json: forced_decoder_ids must hold pairs of a place and a "
                f"token, not {quoted(pair)}"
            )
        opening |= {int(pair[0]): id_ for id_ in _ids(checkpoint, "forced_decoder_ids", pair[1])}
    if not pairs and isinstance(tasks := generation.get("task_to_id"), dict):  # after the language
        opening |= {2: id_ for id_ in _ids(checkpoint, "task_to_id", tasks.get("transcribe"))}
    for token in model_tokens(checkpoint, "no_timestamps_token_id"):
        if token not in opening.values() and not generation.get("return_timestamps"):
            opening[max(opening) + 1] = token
    return opening


def follows_grammar(request: Request) -> bool:
    """Then no token can be forced on it."""
    return bool(request.structured_outputs or request.tools)


def _ids(checkpoint: Checkpoint, name: str, given: Any) -> list[int]:
    listed = [] if given is None else given if isinstance(given, list) else [given]
    try:
        ids: list[int] = token_array(name, listed, checkpoint.spec.vocab_size).tolist()
    except RequestError as error:
        raise ConfigError(f"generation_config.json: {error}") from None
    return ids
