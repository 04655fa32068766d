"""transformers as the reference for encoder-decoders, one unpadded input at a time."""

from functools import cache

import numpy as np
import torch
from transformers import AutoConfig, GenerationMixin

from tests.support.checkpoints import auto_class
from tests.support.oracle import random_ids

GREEDY = {"temperature": 0, "logprobs": 0}


@cache
def reference(model):
    kind = auto_class(AutoConfig.from_pretrained(model))
    return kind.from_pretrained(model, dtype=torch.float32).eval()


def source(family, length, seed=0):
    """A request's fields with an input for the tiny model. transformers' Whisper has one length."""
    if family == "whisper":
        return {"encoder_features": np.random.default_rng([length, seed]).normal(size=(150, 8))}
    return {"encoder_input": random_ids(length, length + seed)}


def _inputs(given):
    if "encoder_features" in given:
        return {"input_features": torch.tensor(given["encoder_features"]).float().T[None]}
    return {"input_ids": torch.tensor([given["encoder_input"]])}


@torch.no_grad()
def forward(model, given, decoder_ids):
    return reference(model)(**_inputs(given), decoder_input_ids=torch.tensor([decoder_ids]))


def generate(model, given, **settings):
    """The plain loop: Whisper's own wraps it in its prompts and segments."""
    return GenerationMixin.generate(
        reference(model), **_inputs(given), return_dict_in_generate=True, **settings
    )


def assert_greedy_matches(model, given, result, start=None):
    """Every token is the reference's argmax, so its own greedy run would give the same ones."""
    start = start or [reference(model).generation_config.decoder_start_token_id]
    assert result.error is None
    for output in result.outputs:
        logits = forward(model, given, start + output.token_ids[:-1]).logits[0, len(start) - 1 :]
        assert output.token_ids == logits.argmax(-1).tolist()
        np.testing.assert_allclose(output.logprobs, logits.log_softmax(-1).amax(-1), atol=1e-3)
