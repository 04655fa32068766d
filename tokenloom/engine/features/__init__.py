"""The worker's features, in the order in which they act."""

from dataclasses import dataclass

from tokenloom.engine.features.logprobs import Logprobs
from tokenloom.engine.features.penalties import Penalties
from tokenloom.engine.features.protocols import InputProvider, LogitsStage, OutputCollector
from tokenloom.engine.frames import Sampling
from tokenloom.kernels.data import History
from tokenloom.kernels.interface import Kernels

# Warm-up runs with these, so that nothing is compiled or first allocated while serving.
EVERYTHING_ON = Sampling(temperature=1.0, top_k=8, top_p=0.9, repetition_penalty=1.1, logprobs=5)


@dataclass(frozen=True)
class Features:
    providers: list[InputProvider]
    stages: list[LogitsStage]
    collectors: list[OutputCollector]


def build_features(kernels: Kernels, history: History) -> Features:
    return Features(
        providers=[],
        stages=[Penalties(kernels, history)],
        collectors=[Logprobs(len(history.lengths))],
    )
