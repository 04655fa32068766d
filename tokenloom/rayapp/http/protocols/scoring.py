"""Routes for rerankers and classifiers: Cohere's and Jina's rerank, vLLM's score and classify."""

import time
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.pooling.inputs import OPTIONS, PoolingCall, PoolingInputs, sigmoid
from tokenloom.engine.validation import boolean, checked_list, checked_object, checked_text, integer
from tokenloom.rayapp.http.bodies import json_body, required, run_parser
from tokenloom.rayapp.http.directory import check_model
from tokenloom.rayapp.http.generation import new_id
from tokenloom.rayapp.http.routing import (
    Body,
    ModelChoice,
    ModelRoutes,
    NoEffect,
    Prompts,
    Shape,
    described_as,
)
from tokenloom.rayapp.http.serialization import MAX_JSON_ARRAY_BYTES, Json
from tokenloom.rayapp.http.streaming import listing_response

MAX_DOCUMENTS = 10_000  # the same as Cohere's limit
_MAX_RANK_FIELDS = 64
# vLLM has had each of these names for the two sides of a pair.
_SIDES = ("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")
Texts = Annotated[Any, described_as(str | list[str])]
routes = ModelRoutes()


class PoolingBody(ModelChoice, kw_only=True):
    """The fields that these routes share."""

    prompt: str | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    priority: int | None = None
    timeout: float | None = None
    user: NoEffect = None
    request_id: NoEffect = None
    cache_salt: NoEffect = None


class PairsBody(PoolingBody, kw_only=True):
    """The fields for pairs of a query and a document."""

    instruction: Annotated[str | None, Meta(description="Another name for prompt.")] = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


class RerankRequest(PairsBody, kw_only=True):
    """A query, and up to 10,000 documents to sort by their relevance to it."""

    query: str
    documents: list[str | dict[str, Any]]
    top_n: int | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    truncation: bool | None = None
    max_chunks_per_doc: int | None = None


class ScoreRequest(PairsBody, kw_only=True):
    """Pairs to score, as `queries` and `documents` or under vLLM's other names for the two."""

    queries: Texts = None
    documents: Texts = None
    items: Texts = None
    text_1: Texts = None
    text_2: Texts = None
    data_1: Texts = None
    data_2: Texts = None
    encoding_format: Literal["float"] | None = None


class ClassifyRequest(PoolingBody, kw_only=True):
    """Text or token ids to classify, or a list of up to 10,000 such inputs."""

    input: Prompts
    add_special_tokens: bool | None = None


class PoolingUsage(Shape):
    """The count of tokens in all inputs."""

    prompt_tokens: int
    total_tokens: int


class RankedDocument(Shape):
    """A document's place in the request, and its score."""

    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(Shape):
    """The documents, with the most relevant first. `meta` has the usage as Cohere gives it."""

    id: str
    model: str
    results: list[RankedDocument]
    usage: PoolingUsage
    meta: dict[str, Any]


class Score(Shape):
    """One pair's score."""

    index: int
    object: Literal["score"]
    score: float


class Classes(Shape):
    """One input's likeliest label, and the probability of each label."""

    index: int
    label: str
    probs: list[float]
    num_classes: int


class Listing(Shape):
    """What the answers of score and classify share."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: PoolingUsage


class Scores(Listing):
    """A score for each pair."""

    data: list[Score]


class Classification(Listing):
    """The classes of each input."""

    data: list[Classes]


_PAIRS = {"query": "What draws moths?", "documents": ["Lamps draw moths.", "Snow is cold."]}


@routes.post("/rerank", RerankRequest, Ranking, documented=False)
@routes.post("/v2/rerank", RerankRequest, Ranking, example=_PAIRS)
@routes.post("/v1/rerank", RerankRequest, Ranking, example=_PAIRS)
async def rerank(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Sort documents by their relevance to a query."""
    inputs, body = await _read(engine, http, RerankRequest, "score")
    query = checked_text("query", required(body, "query"))
    documents = checked_list("documents", required(body, "documents"), MAX_DOCUMENTS)
    top_n = integer(0, 1 << 30)("top_n", body.get("top_n", 0)) or None
    # Jina returns the documents unless it is told not to. Cohere's second version never does.
    usual = not http.url.path.endswith("/v2/rerank")
    echoes = boolean("return_documents", body.get("return_documents", usual))
    chunks = integer(1, 1 << 30)("max_chunks_per_doc", body.get("max_chunks_per_doc", 2))
    if boolean("truncation", body.get("truncation", False)) or chunks == 1:
        body.setdefault("truncate_prompt_tokens", -1)
    fields = checked_list("rank_fields", body.get("rank_fields", []), _MAX_RANK_FIELDS)
    names = [checked_text("rank_fields", name) for name in fields] or ["text"]
    texts = await run_parser(
        lambda: [_document_text(one, at, names) for at, one in enumerate(documents)],
        len(await http.body()),
    )
    # These clients take a score to be between 0 and 1, whatever activation the checkpoint names.
    squashes = boolean("use_activation", body.pop("use_activation", True)) and inputs.spec.labels
    options = _pair_options(inputs, body) | {"use_activation": False}
    scores = await engine.pool(call := inputs.score(query, texts, options))
    order = np.argsort(-scores, kind="stable")[:top_n].tolist()
    relevance = (sigmoid(scores.astype(np.float64)) if squashes else scores).tolist()

    def result(rank: int) -> Json:
        document = documents[at := order[rank]]
        entry = {"index": at, "relevance_score": relevance[at]}
        if echoes:
            own = {} if isinstance(document, str) else document
            entry["document"] = {"text": texts[at]} | own
        return entry

    head = {
        "id": new_id("rerank-"),
        "model": engine.model_name,
        "usage": usage(call.tokens),
        "meta": {"tokens": {"input_tokens": call.tokens}},
    }
    size = len(await http.body()) if echoes else len(order)
    return await listing_response(head, "results", map(result, range(len(order))), size)


@routes.post("/score", ScoreRequest, Scores, documented=False)
@routes.post("/v1/score", ScoreRequest, Scores, example={"queries": "Moth", "documents": ["Lamp"]})
async def score(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Score pairs of a query and a document."""
    inputs, body = await _read(engine, http, ScoreRequest, "score")
    given = {name for sides in _SIDES for name in sides if name in body}
    if (sides := next((one for one in _SIDES if set(one) == given), None)) is None:
        message = f"give queries and documents, or text_1 and text_2, not {sorted(given)}"
        raise RequestError("invalid_value", "queries", message)
    if body.get("encoding_format", "float") != "float":
        raise invalid("encoding_format", body["encoding_format"], "'float'")
    try:
        call = inputs.score(body[sides[0]], body[sides[1]], _pair_options(inputs, body), sides[1])
        most = MAX_DOCUMENTS * (1 if inputs.spec.labels else 2)  # An embedder runs the queries too.
        check_count(sides[1], call.count, call.width, most)
        scores = (await engine.pool(call)).tolist()
    except RequestError as error:
        field = sides[0] if error.field == "query" else error.field
        raise RequestError(error.code, field, error.message) from None
    data = ({"index": at, "object": "score", "score": one} for at, one in enumerate(scores))
    return await listing_response(_head("score-", engine, call), "data", data, len(scores))


@routes.post("/classify", ClassifyRequest, Classification, example={"input": ["I like moths."]})
async def classify(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Give the probability of each label, for one input or several."""
    inputs, body = await _read(engine, http, ClassifyRequest, "classify")
    call = inputs.classify(required(body, "input"), options_of("classify", body), "input")
    check_count("input", call.count, call.width, MAX_DOCUMENTS)
    rows, labels = np.atleast_2d(await engine.pool(call)), inputs.spec.labels
    data = (
        {"index": at, "label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}
        for at, row in enumerate(rows)
    )
    return await listing_response(_head("classify-", engine, call), "data", data, rows.size)


def options_of(call: str, body: Json) -> Json:
    """Return the fields of a body that are options of the engine's call."""
    return {name: body[name] for name in OPTIONS[call] if name in body}


def check_count(field: str, count: int, width: int, most: int) -> None:
    """Refuse over `most` inputs, or more than fit in one JSON answer at `width` numbers each."""
    if count > (limit := min(most, MAX_JSON_ARRAY_BYTES // (4 * width))):
        message = f"{field} has {count} entries, and the limit is {limit}; send it in parts"
        raise RequestError("invalid_value", field, message)


def usage(tokens: int) -> Json:
    """Return the fields of `PoolingUsage`."""
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def _read(
    engine: AsyncLLM, http: HttpRequest, kind: type[Body], call: str
) -> tuple[PoolingInputs, Json]:
    body = await json_body(http)
    check_model(body, engine)
    body = checked_object("body", body, kind.field_names())
    return engine.input_processor.pooling_for(call), body


def _pair_options(inputs: PoolingInputs, body: Json) -> Json:
    if (count := len(inputs.spec.labels)) > 1:
        message = f"a score needs a model with one label, and this one has {count}: use /classify"
        raise RequestError("unsupported", "model", message)
    instruction = body.get("instruction")
    if instruction is not None and body.setdefault("prompt", instruction) != instruction:
        raise RequestError("conflict", "instruction", "give instruction or prompt, and not both")
    # To vLLM, a limit of 0 on either text is no limit.
    unset = [name for name in body if name.startswith("max_tokens_per") and body[name] == 0]
    return {name: value for name, value in options_of("score", body).items() if name not in unset}


def _document_text(document: Any, at: int, names: list[str]) -> Any:
    """Return what is ranked of a document: itself, its one field, or a line for each of several."""
    if isinstance(document, str):
        return document
    if not isinstance(document, dict):
        raise _bad_document(at, document, "text")
    for name in names:
        if not isinstance(document.get(name), str):
            raise _bad_document(at, document, f"text, or an object with text in {quoted(name)}")
    if len(names) == 1:
        return document[names[0]]
    return "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(names))


def _bad_document(at: int, document: Any, expected: str) -> RequestError:
    message = invalid(f"documents[{at}]", document, expected).message
    return RequestError("invalid_value", "documents", message)


def _head(prefix: str, engine: AsyncLLM, call: PoolingCall) -> Json:
    return {
        "id": new_id(prefix),
        "object": "list",
        "created": int(time.time()),
        "model": engine.model_name,
        "usage": usage(call.tokens),
    }
