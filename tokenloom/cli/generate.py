"""`tokenloom generate`: runs a model in this process, on one prompt or a file of requests."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from tokenloom.cli.batch import run_batch
from tokenloom.cli.provenance import Provenance
from tokenloom.cli.settings import ModelArgument, TemperatureOption, with_settings
from tokenloom.cli.terminal import show
from tokenloom.engine.config import checked_config
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.frontend.input_processor import validate_request
from tokenloom.engine.llm import LLM
from tokenloom.engine.request import Request

_PROMPT_MAX_TOKENS = 256


@with_settings
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--input",
            help="A JSON Lines file of requests, or of OpenAI's batch lines; - is standard input.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--output", help="The file for the results, or - for standard output."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip requests that already have a result in --output.")
    ] = False,
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Send PROMPT as a user message, through the chat template."),
    ] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help=f"The most tokens to generate. The default is {_PROMPT_MAX_TOKENS}, or with "
            "--input the rest of the context."
        ),
    ] = None,
    temperature: TemperatureOption = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample only from the k likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample only from the likeliest tokens up to this probability."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed for sampling.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A stop string. Repeat the flag for several.")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Run a model on one prompt, or on a file of requests, without a server."""
    flags = Request(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
    )
    defaults = vars(validate_request(flags))
    load = partial(LLM, model, **settings)
    if source is None:
        if target is not None or resume:
            raise ConfigError("--output and --resume apply only with --input")
        if prompt is None:
            raise ConfigError("give a prompt, or a file of requests with --input")
        inputs = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        _print_answer(load, Request(**{"max_tokens": _PROMPT_MAX_TOKENS, **defaults, **inputs}))
        return
    if prompt is not None:
        raise ConfigError("give a prompt or --input, not both")
    if chat:
        raise ConfigError('--chat does not apply with --input; give each line "messages" instead')
    if target is None:
        raise ConfigError("--input needs --output: a file, or - for standard output")
    provenance = Provenance(checked_config(model, **settings))
    raise typer.Exit(run_batch(load, provenance, source, target, defaults, resume))


def _print_answer(load: Callable[[], LLM], request: Request) -> None:
    """Load the model, and stream its answer to standard output."""
    validate_request(request)  # Refuse a bad request before the model loads.
    with load() as llm:
        for delta in llm.stream(request):
            show("".join(output.text for output in delta.outputs))
            if delta.error is not None:
                raise delta.error
    print()
