"""The `openai-batch` task."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.language import openai_requests, records
from freeride.tasks.language.openai_requests import Chat, Completion, Embeddings, Refusal, Request, Survey
from freeride.tasks.language.openai_responses import Responses


def check(requests: Path, out: Path, batch: int, batch_tokens: int | None, **_: object) -> None:
    records.check(requests, out, batch, batch_tokens)
    openai_requests.require_usable(requests)


@freeride.task
def openai_batch(
    ctx: freeride.Context,
    requests: Path,
    *,
    model: str,
    out: Path,
    batch: int = 1024,
    batch_tokens: int | None = None,
    continuous: bool | None = None,
) -> None:
    """Answers a batch file of OpenAI's: /v1/chat/completions, /v1/completions and /v1/embeddings.

    Each line gets one line, in order: its answer, or an error that says why it cannot be honoured.
    Batches are continuous for the common kinds of model, except on a GPU that has no flash attention for it.

    Example: freeride submit openai-batch in.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out out.jsonl
    """
    from freeride.tasks.language import openai_endpoints

    survey = Survey(requests)
    _say_what_is_not_used(survey, model)
    responses = Responses(requests, model, created_s=int(requests.stat().st_mtime))
    endpoints: dict[type, Any] = {}
    if Embeddings in survey.kinds:
        endpoints[Embeddings] = openai_endpoints.EmbeddingsEndpoint(responses, ctx.device)
    if survey.kinds - {Embeddings} and openai_endpoints.can_generate(model):
        endpoints[Chat] = endpoints[Completion] = openai_endpoints.CompletionsEndpoint(responses, ctx.device)
    distinct_endpoints = list(dict.fromkeys(endpoints.values()))
    with ctx.setup():
        for endpoint in distinct_endpoints:
            endpoint.set_up(batch, batch_tokens, continuous)

    def read(share: slice) -> Iterator[Request]:
        for number, line in itertools.islice(records.numbered_lines(requests), share.start, share.stop):
            request = openai_requests.parse(line, number)
            if earlier := survey.earlier_lines.get(number):
                responses.refuse(request, Refusal("duplicate_custom_id", f"line {earlier} has this custom_id too"))
            elif request.refusal:
                responses.refuse(request, request.refusal)
            elif type(request.body) not in endpoints:
                responses.refuse(request, Refusal("unsupported_model", f"{model} does not generate text"))
            yield request

    def plan(window: list[Any]) -> Iterator[list[records.Record]]:
        for request in window:
            try:
                endpoints[type(request.body)].prepare(request)
            except Refusal as refusal:
                responses.refuse(request, refusal)
        ready = [request for request in window if request.result is None]
        for endpoint in distinct_endpoints:
            yield from endpoint.plan([request for request in ready if endpoints[type(request.body)] is endpoint])

    def run(group: list[Any]) -> Iterator[None]:
        yield from endpoints[type(group[0].body)].run(group)

    records.process_with(ctx, requests, read, out, plan, run)


def _say_what_is_not_used(survey: Survey, model: str) -> None:
    if others := sorted(survey.models - {model}):
        print(f"{model} answers every request, also those that name {', '.join(map(ascii, others[:5]))}")
    if survey.unused_fields:
        print(f"these fields concern OpenAI's service, and have no effect: {', '.join(sorted(survey.unused_fields))}")
