"""Answers OpenAI's requests with a Hugging Face model."""

import base64
import inspect
from collections.abc import Iterator
from typing import Any

import jinja2
import torch
import transformers

from freeride.tasks.language import encoders, models, records
from freeride.tasks.language.generators import Generator
from freeride.tasks.language.openai_requests import Chat, Completion, Embeddings, Refusal, Request
from freeride.tasks.language.openai_responses import Responses
from freeride.tasks.language.records import Record
from freeride.tasks.language.sequences import Sampling, Sequence

# The limits for a request that names none. The first is OpenAI's. The second ends a model that repeats itself for ever.
COMPLETION_TOKENS = 16
CHAT_TOKENS = 4096
EMBEDDING_BATCH_TOKENS = 32768


def can_generate(name: str) -> bool:
    """transformers would give an embedding model a random head, and it would write nonsense."""
    with models.loading(name):
        architectures = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures
    kinds = [getattr(transformers, architecture, None) for architecture in architectures or []]
    return all(kind.can_generate() for kind in kinds if kind)


class CompletionsEndpoint:
    """Serves chats too."""

    def __init__(self, responses: Responses, device: str) -> None:
        self._responses = responses
        self._generator = Generator(responses.model, device, has_mixed_limits=True)
        self._tokenizer = self._generator.tokenizer
        self._vocabulary = models.vocabulary(self._generator.network)
        self._reserved_names = {"messages", "self", *inspect.signature(self._tokenizer.apply_chat_template).parameters}

    def set_up(self, rows: int, tokens: int | None, continuous: bool | None) -> None:
        self._generator.set_up(rows, tokens, continuous, num_beams=1, num_return_sequences=1)

    def prepare(self, request: Request) -> None:
        body = request.body
        assert isinstance(body, Chat | Completion)
        is_chat = isinstance(body, Chat)
        prompts = [self._chat_tokens(body)] if isinstance(body, Chat) else list(map(self._tokens, body.prompts()))
        self._require_known("logit_bias", list(body.logit_bias))
        stops = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop)
        seed = request.digest if body.seed is None else body.seed
        for prompt in prompts:
            self._require_known("messages" if is_chat else "prompt", prompt)
            limit = self._limit(len(prompt), body.max_tokens, CHAT_TOKENS if is_chat else COMPLETION_TOKENS)
            for choice in range(body.n):
                sampling = Sampling(
                    temperature=body.temperature,
                    top_k=max(0, body.top_k),
                    top_p=body.top_p,
                    seed=f"{seed} {choice}",
                    presence_penalty=body.presence_penalty,
                    frequency_penalty=body.frequency_penalty,
                    logit_bias=body.logit_bias,
                )
                request.sequences.append(Sequence(prompt, limit, sampling, stops, is_chat or self._generator.two_part))

    def _chat_tokens(self, body: Chat) -> list[int]:
        if not self._tokenizer.chat_template:
            raise Refusal("unsupported_model", f"{self._responses.model} has no chat template: use /v1/completions")
        if reserved := self._reserved_names & body.chat_template_kwargs.keys():
            raise Refusal("unsupported_parameter", f"`chat_template_kwargs` may not have `{min(reserved)}`")
        turns = [message.turn() for message in body.messages]
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **body.chat_template_kwargs
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Refusal("invalid_request", f"the model's chat template refuses the messages: {error}") from error
        return list(self._tokenizer(text, add_special_tokens=False).input_ids)

    def _tokens(self, prompt: str | list[int]) -> list[int]:
        return list(self._tokenizer(prompt).input_ids) if isinstance(prompt, str) else prompt

    def _require_known(self, name: str, tokens: list[int]) -> None:
        if max(tokens, default=0) >= self._vocabulary:
            message = f"`{name}` has the token {max(tokens)}, and the model's last is {self._vocabulary - 1}"
            raise Refusal("invalid_request", message)

    def _limit(self, prompt_tokens: int, asked: int | None, default: int) -> int:
        if not prompt_tokens:
            raise Refusal("invalid_request", "the prompt has no tokens")
        context = self._generator.context_length
        room = context - (1 if self._generator.two_part else prompt_tokens)
        if prompt_tokens > context or room < (asked or 1):
            raise Refusal(
                "context_length_exceeded",
                f"the prompt has {prompt_tokens:,} tokens and the answer needs room for {asked or 1:,}, "
                f"but the model's context is {context:,}",
            )
        return asked or min(default, room)

    def plan(self, requests: list[Any]) -> Iterator[list[Record]]:
        return self._generator.plan(requests)

    def run(self, requests: list[Any]) -> Iterator[None]:
        yield from self._generator.run(requests)
        for request in requests:
            choices: list[tuple[str, str]] = []
            new_tokens = 0
            for sequence in request.sequences:
                text, count, has_stopped = self._generator.texts.ending(sequence)
                if isinstance(request.body, Completion) and request.body.echo:
                    text = self._echo(request.body.prompts()[len(choices) // request.body.n]) + text
                choices.append((text, "stop" if has_stopped else "length"))
                new_tokens += count
            prompt_tokens = sum(len(sequence.prompt) for sequence in request.sequences[:: request.body.n])
            self._responses.complete(request, choices, prompt_tokens, new_tokens)

    def _echo(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else str(self._tokenizer.decode(prompt, skip_special_tokens=True))


class EmbeddingsEndpoint:
    def __init__(self, responses: Responses, device: str) -> None:
        self._responses, self._device = responses, device
        with models.loading(responses.model):
            self._encoder = encoders.load(responses.model, None, device)

    def set_up(self, rows: int, tokens: int | None, _continuous: bool | None) -> None:
        self._encoder.network.to(self._device)
        self._most_rows, self._most_tokens = rows, tokens or EMBEDDING_BATCH_TOKENS

    def prepare(self, request: Request) -> None:
        assert isinstance(request.body, Embeddings)
        texts = [request.body.input] if isinstance(request.body.input, str) else request.body.input
        for index, (text, tokens) in enumerate(zip(texts, self._encoder.tokenize(texts), strict=True)):
            if not 0 < len(tokens) <= self._encoder.most_tokens:
                raise Refusal(
                    "context_length_exceeded" if tokens else "invalid_request",
                    f"input {index} has {len(tokens):,} tokens, and the model takes 1 to {self._encoder.most_tokens:,}",
                )
            request.inputs.append(Record(request.line_number, text, tokens))

    def _batches(self, requests: list[Request]) -> Iterator[list[Record]]:
        inputs = [item for request in requests for item in request.inputs]
        return records.batches(inputs, self._most_rows, self._most_tokens)

    def plan(self, requests: list[Any]) -> Iterator[list[Record]]:
        """A request runs with the batch that would have its longest input."""
        unplanned = {request.line_number: request for request in requests}
        for batch in self._batches(requests):
            if group := [unplanned.pop(item.id) for item in batch if item.id in unplanned]:
                yield group

    def run(self, requests: list[Any]) -> Iterator[None]:
        vectors: dict[int, torch.Tensor] = {}
        for number, batch in enumerate(self._batches(requests)):
            if number:
                yield
            made = torch.nn.functional.normalize(self._encoder.encode(batch)).cpu()
            vectors.update(zip(map(id, batch), made, strict=True))
        for request in requests:
            try:
                written = [_written(vectors[id(item)], request.body) for item in request.inputs]
                self._responses.embed(request, written, sum(len(item.tokens) for item in request.inputs))
            except Refusal as refusal:
                self._responses.refuse(request, refusal)


def _written(vector: torch.Tensor, body: Embeddings) -> str | list[float]:
    if body.dimensions not in (None, len(vector)):
        message = f"the model's vectors have {len(vector)} numbers: leave out `dimensions`"
        raise Refusal("unsupported_parameter", message)
    if not vector.isfinite().all():
        raise Refusal("model_error", "the model gave numbers that are not finite")
    if body.encoding_format == "base64":
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.double().round(decimals=8).tolist()  # float32's digits, and no more
