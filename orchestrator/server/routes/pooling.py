"""POST /v1/embeddings and /v1/classify. Each input is a request of its own, and the stage batches them."""

import asyncio
import re
from typing import Any

import msgspec

from ...stages import Embedding, RequestError, Scores
from ..api_errors import ApiError
from ..caller import request_id
from ..capabilities import CLASSIFY, EMBEDDINGS
from ..response import JSON, GraphResponse, Pieces
from ..schemas import EmbeddingsBody, PoolingBody
from ..service import Service

_AT_ONCE = 32  # of one body's inputs, so that a long list leaves room for other clients
_OPENAI_MODEL = re.compile(r"((openai|azure)/)?text-(embedding|search|similarity)-", re.IGNORECASE)


def embed(service: Service, body: EmbeddingsBody) -> GraphResponse:
    service.capabilities.require(EMBEDDINGS)
    id = request_id()

    def encode(embeddings: list[Embedding]) -> bytes:
        vectors = [embedding.vector.astype("<f4") for embedding in embeddings]
        if body.dimensions not in (None, width := len(vectors[0])):
            raise ApiError(f"`dimensions` can only be {width}, the model's own", "dimensions")
        values = [vector.tobytes() if body.encoding_format == "base64" else vector.tolist() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
        tokens = sum(embedding.tokens for embedding in embeddings)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return msgspec.json.encode({"object": "list", "model": service.capabilities.name, "data": data, "usage": usage})

    async def pieces() -> Pieces:
        yield await asyncio.to_thread(encode, await _answers(service, id, body, service.capabilities.embedding))

    return GraphResponse(service, id, pieces(), JSON)


def classify(service: Service, body: PoolingBody) -> GraphResponse:
    service.capabilities.require(CLASSIFY)
    id = request_id()

    async def pieces() -> Pieces:
        answers: list[Scores] = await _answers(service, id, body, service.capabilities.scores)
        data = [
            {"object": "classification", "index": index, "label": max(scores, key=scores.__getitem__), "scores": scores}
            for index, scores in enumerate(answer.scores for answer in answers)
        ]
        yield msgspec.json.encode({"object": "list", "model": service.capabilities.name, "data": data})

    return GraphResponse(service, id, pieces(), JSON)


async def _answers(service: Service, id: str, body: PoolingBody, output: str | None) -> list[Any]:
    given = body.input
    inputs: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if not isinstance(inputs[0], str) and _OPENAI_MODEL.match(body.model or ""):
        raise ApiError(
            f"`input` holds token ids for one of OpenAI's models, and they mean other words to "
            f"'{service.capabilities.name}'. Send text: in LangChain, set `check_embedding_ctx_length=False`. "
            "If the ids are from the served model's own tokenizer, leave OpenAI's name out of `model`.",
            "input",
            code="foreign_token_ids",
        )
    answers: dict[int, Any] = {}
    unstarted = iter(enumerate(inputs))

    async def work() -> None:
        for index, item in unstarted:
            request = {"text" if isinstance(item, str) else "token_ids": item, "outputs": [output]}
            try:
                async with service.run({"id": id if len(inputs) == 1 else f"{id}-{index}", **request}) as run:
                    async for piece in run:
                        answers[index] = piece.data
            except RequestError as error:
                param = f"input[{index}]" if inputs is given else "input"
                raise ApiError(f"`{param}`: {error}", param) from None

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(_AT_ONCE, len(inputs), service.capabilities.graph.limits.requests)):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [answers[index] for index in range(len(inputs))]
