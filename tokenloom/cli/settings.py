"""The options that commands share, including a flag for each setting of `Config`."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tokenloom.engine.config import VLLM_NAMES, Config, setting_choices, setting_type, takes_several
from tokenloom.engine.errors import ConfigError

ModelArgument = Annotated[
    str, typer.Argument(help="A Hugging Face model name, or a local checkpoint folder.")
]
TemperatureOption = Annotated[
    float | None, typer.Option(help="The sampling temperature. 0 is greedy decoding.")
]
UrlOption = Annotated[str, typer.Option(help="The URL of a running server.")]
_FIELDS = [field for field in dataclasses.fields(Config) if field.name != "model"]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add a flag for each engine setting to a command, which gets those given as `settings`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {field.name: _parsed(field, arguments.pop(field.name)) for field in _FIELDS}
        command(**arguments, settings={k: v for k, v in given.items() if v is not None})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    parameters = own + [_flag(field) for field in _FIELDS]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _flag(field: "dataclasses.Field[Any]") -> inspect.Parameter:
    """Return the typer option for one setting, which also accepts vLLM's name for it."""
    kind, about, choices = setting_type(field), field.metadata["about"], setting_choices(field)
    names = [field.name, *(alias for alias, name in VLLM_NAMES.items() if name == field.name)]
    form = "--{0}/--no-{0}" if kind is bool else "--{0}"
    about += f" One of: {', '.join(map(str, choices))}." if choices else ""
    about += " Give it as JSON." if kind is dict else ""
    about += " Separate values with commas." if kind is list else ""
    about += " Repeat the flag for several." if takes_several(field) else ""
    flags = [form.format(name.replace("_", "-")) for name in names]
    option = typer.Option(None, *flags, help=about, rich_help_panel="Settings")
    annotation: Any = list[str] if takes_several(field) else str if kind in (dict, list) else kind
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation | None
    )


def _parsed(field: "dataclasses.Field[Any]", value: Any) -> Any:
    """Return a flag's value, parsed as JSON if its setting is a dictionary."""
    if takes_several(field) and len(value or ()) < 2:
        return value[0] if value else None
    if value is None or setting_type(field) is not dict:
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ConfigError(f"--{field.name.replace('_', '-')} must be JSON: {error}") from None
