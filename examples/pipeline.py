"""A Serve deployment of your own that calls the model by its handle.

python examples/pipeline.py [MODEL]
"""

import asyncio
import sys

from ray import serve
from ray.serve.handle import DeploymentHandle

from tokenloom.rayapp import build_app


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Likeliest:
    """Scores some texts together, and gives the one that the model finds least surprising."""

    def __init__(self, model: DeploymentHandle) -> None:
        self._model = model

    async def choose(self, texts: list[str]) -> str:
        calls = [self._model.generate.remote(t, max_tokens=0, returns=["loss"]) for t in texts]
        perplexities = [result.perplexity for result in await asyncio.gather(*calls)]
        return texts[perplexities.index(min(perplexities))]


model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
handle = serve.run(Likeliest.bind(build_app({"model": model})), name="example", route_prefix=None)
print(handle.choose.remote(["Snow is cold.", "Snow is loud.", "Cold snow is."]).result())
serve.delete("example")
