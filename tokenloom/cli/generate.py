"""`tokenloom generate`."""

from typing import Annotated, Any

import typer

from tokenloom.cli.settings import ModelArgument, with_settings
from tokenloom.cli.terminal import show
from tokenloom.engine.llm import LLM
from tokenloom.engine.request import Request
from tokenloom.engine.validation import checked_fields


@with_settings
def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message.")] = False,
    max_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="May be given several times.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Print what a model makes of one prompt, without a server."""
    request = Request(
        None if chat else prompt,
        messages=[{"role": "user", "content": prompt}] if chat else None,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
    )
    checked_fields(request)  # before the wait for the model
    with LLM(model, **settings) as llm:
        for delta in llm.stream(request):
            show("".join(output.text for output in delta.outputs))
            if delta.error is not None:
                raise delta.error
    print()
