"""`tokenloom chat`."""

import asyncio
from typing import Annotated, Any

import typer

from tokenloom.cli.terminal import note, show
from tokenloom.engine.errors import RequestError


def chat(
    url: Annotated[str, typer.Option(help="A running server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="By default, the first it lists.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
) -> None:
    """Talk to a served model. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from tokenloom.bench.server import Server

    server = Server(url)
    model = model or asyncio.run(server.first_model())
    note(f"Talking to {model!r}. Ctrl-D leaves.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature}

    async def answer(body: dict[str, Any], pieces: list[str]) -> None:
        async with server.session() as http:
            async for chunk in server.chunks(http, "chat/completions", body):
                for choice in chunk["choices"]:
                    pieces.append(choice["delta"].get("content") or "")
                    show(pieces[-1])

    while (line := _read()) is not None:
        asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
        try:
            asyncio.run(answer({**fields, "messages": asked}, pieces))
        except KeyboardInterrupt:
            pass
        except RequestError as error:  # the conversation goes on without this turn
            note(f"error: {error}")
            continue
        print()
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _read() -> str | None:
    try:
        while not (line := input("> ")).strip():
            pass
    except (EOFError, KeyboardInterrupt):
        print()
        return None
    return line
