"""The models behind one URL or handle, and which of them a request is for."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tokenloom.engine.errors import RequestError, quoted
from tokenloom.engine.frontend.controls import CONTROL_CALLS, Reach
from tokenloom.engine.frontend.input_processor import InputProcessor
from tokenloom.engine.tenants import may_use
from tokenloom.engine.text.tokenizer import Tokenizer


class ServedModel(Protocol):
    """A model that takes control calls: an engine, a replica, or a gateway's pool of replicas."""

    @property
    def model_name(self) -> str: ...

    @property
    def aliases(self) -> Sequence[str]:
        """The model's other served names."""

    @property
    def max_model_len(self) -> int | None:
        """The context length, or None while only a replica that has yet to start could tell."""

    async def control(self, name: str, /, **arguments: Any) -> Any:
        """Make a control call, and return its answer."""


class FrontEnd(Protocol):
    """What a protocol needs of a model in order to read a body and write its response."""

    model_name: str
    aliases: Sequence[str]
    tokenizer: Tokenizer
    input_processor: InputProcessor


Model = TypeVar("Model", bound=ServedModel, covariant=True)


class Directory(Generic[Model]):
    """The server's models, by name."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = {model.model_name: model for model in models}
        self.by_any_name = {
            name: model for model in models for name in (model.model_name, *model.aliases)
        }

    def find(self, name: object) -> Model:
        """Return the model of that name. None stands for the only one that the caller may use."""
        allowed = self.allowed()
        models = {model.model_name: model for model in allowed.values()}
        if name is None and len(models) > 1:
            names = ", ".join(map(repr, models))
            raise RequestError("invalid_value", "model", f"model is required: one of {names}")
        if name is None and models:
            return next(iter(models.values()))
        if not isinstance(name, str) or name not in allowed:
            raise _not_served(name, allowed)
        return allowed[name]

    def allowed(self) -> dict[str, Model]:
        """Return the models that the current tenant may use, by each of their names."""
        named = self.by_any_name.items()
        return {name: one for name, one in named if may_use((one.model_name, *one.aliases))}

    async def adapters(self) -> list[tuple[str, Model]]:
        """Return the name of every LoRA adapter that the caller may use, with its base model."""
        names = await asyncio.gather(*(one.control("list_loras") for one in self.models.values()))
        pairs = zip(names, self.models.values(), strict=True)
        found = ((name, one) for own, one in pairs for name in own if may_use([name]))
        return [(name, one) for name, one in found if name not in self.by_any_name]

    async def route(self, name: object) -> tuple[Model, str | None]:
        """Return the model that a request's `model` names, and the adapter if it names one."""
        if isinstance(name, str) and name not in self.by_any_name:
            owners = [one for adapter, one in await self.adapters() if adapter == name]
            if len(owners) > 1:
                message = f"several models have an adapter {quoted(name)}: give model and lora"
                raise RequestError("conflict", "model", message)
            if owners:
                return owners[0], name
        return self.find(name), None

    async def control(self, call: str, model: object, arguments: dict[str, Any]) -> Any:
        """Make a control call on a model. `stats` and calls that name a request need no model."""
        if model is None and len(self.models) > 1:
            if call == "stats":
                return {"models": await self.stats()}
            if CONTROL_CALLS[call].reach is Reach.OWNER:
                return await self._control_owner(call, arguments)
        return await self.find(model).control(call, **arguments)

    async def stats(self) -> dict[str, dict[str, Any]]:
        """Return each model's statistics. One of several that fails is listed with its error."""
        answers = await self._control_each("stats", {})
        for name, answer in answers.items():
            if isinstance(answer, RequestError) and len(answers) == 1:
                raise answer
            if isinstance(answer, RequestError):
                answers[name] = {"replicas": {}, "error": answer.message}
        return answers

    async def _control_owner(self, call: str, arguments: dict[str, Any]) -> bool:
        """Make the call on every model, and return whether one of them had the request."""
        answers = (await self._control_each(call, arguments)).values()
        if any(answer is True for answer in answers):
            return True
        for error in filter(None, answers):
            raise error
        return False

    async def _control_each(self, call: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Make the call on every model, and return each one's answer or error."""

        async def answer(model: ServedModel) -> Any:
            try:
                return await model.control(call, **arguments)
            except RequestError as error:
                return error

        answers = await asyncio.gather(*map(answer, self.models.values()))
        return dict(zip(self.models, answers, strict=True))


def check_model(body: dict[str, Any], engine: FrontEnd) -> None:
    """Remove `model` from a body, and check it. If it names an adapter, set `lora` instead."""
    names = (engine.model_name, *engine.aliases)
    model, allowed = body.pop("model", None), names if may_use(names) else ()
    if allowed and (model is None or (isinstance(model, str) and model in allowed)):
        return
    if not (model in engine.input_processor.adapters and may_use([model])):
        raise _not_served(model, allowed)
    if body.setdefault("lora", model) != model:
        raise RequestError("conflict", "lora", "model and lora name different adapters")


def _not_served(name: object, served: Collection[str]) -> RequestError:
    if not served:  # A tenant is not told of others' models.
        given = "and none was given" if name is None else f"not {quoted(name)}"
        message = f"model must be one that /v1/models lists for this key, {given}"
        return RequestError("model_not_found", "model", message)
    message = (
        f"the model {quoted(name)} is not served here, only {', '.join(map(repr, served))}; ask "
        "for one of those, or add the name to served_model_name"
    )
    return RequestError("model_not_found", "model", message)
