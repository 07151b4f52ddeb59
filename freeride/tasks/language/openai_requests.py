"""The lines of OpenAI's batch input file. A field that is not declared here cannot be honoured, and is refused."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from freeride import FreeRideError
from freeride.tasks.files import checks
from freeride.tasks.language import records

MOST_REQUESTS = 10_000_000  # every id is kept, to find duplicates
MOST_CHOICES = 128
MOST_INPUTS = 2048

Count = Annotated[int, Meta(ge=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Text = Annotated[str, Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
Token = Annotated[int, Meta(ge=0)]


class Refusal(Exception):
    """A request gets an error line."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Envelope(_Strict):
    custom_id: Text
    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class _Body(_Strict):
    model: str | None = None


class Embeddings(_Body, kw_only=True):
    input: Text | Annotated[list[Text], Meta(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class _Generation(_Body):
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**24)] = 0  # vLLM's; 0 and -1 keep every token
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Token, Annotated[float, Meta(ge=-100, le=100)]] = {}


class Completion(_Generation, kw_only=True):
    prompt: Text | Annotated[list[Text | Token | list[Token]], Meta(min_length=1)]
    echo: bool = False

    def prompts(self) -> list[Any]:
        """Each is a text, or a list of tokens."""
        if isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt):
            return [self.prompt]
        return self.prompt

    def __post_init__(self) -> None:
        if any(isinstance(prompt, int) for prompt in self.prompts()):
            raise ValueError("`prompt` mixes single tokens with whole prompts")
        if len(self.prompts()) * self.n > MOST_CHOICES:
            raise ValueError(f"the number of prompts times `n` is over the limit of {MOST_CHOICES}")


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]

    def turn(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class Chat(_Generation, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's

    def __post_init__(self) -> None:
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ")
        self.max_tokens = self.max_tokens or self.max_completion_tokens


Body = Chat | Completion | Embeddings
_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/embeddings": Embeddings,
}
# Programs often write out such defaults. With any other value, the field is refused.
_TURNED_OFF = {
    "stream": False,
    "logprobs": False,
    "top_logprobs": 0,
    "best_of": 1,
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
# These are for OpenAI's accounts and storage, and change no answer.
_BOOKKEEPING = (
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


@dataclass
class Request(records.Record):
    custom_id: str | None = None
    digest: str = ""  # of its line, which gives it its ids, and a seed if it has none
    body: Body | None = None
    refusal: Refusal | None = None
    is_well_formed: bool = False
    unused_fields: list[str] = field(default_factory=list)
    inputs: list[records.Record] = field(default_factory=list)  # to embed


def parse(line: str, number: int) -> Request:
    digest = hashlib.blake2b(f"{number} {line}".encode(errors="surrogatepass"), digest_size=12).hexdigest()
    request = Request(f"batch_req_{digest}", line_number=number, digest=digest)
    try:
        fields = records.json_object(line, float)  # a NaN is refused later, so that its error line has its id
        if isinstance(fields.get("custom_id"), str):
            request.custom_id = fields["custom_id"]
        envelope = msgspec.convert(fields, _Envelope)
        request.is_well_formed = True
        json.dumps(fields, ensure_ascii=False).encode()
        request.body = _body(envelope)
        request.unused_fields = [name for name in _BOOKKEEPING if envelope.body.get(name)]
        request.answer_count = _answer_count(request.body)
    except UnicodeError:
        request.refusal = Refusal("invalid_request", "the text is not valid UTF-8")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        request.refusal = Refusal("invalid_request", str(error))
    except Refusal as refusal:
        request.refusal = refusal
    return request


def _body(envelope: _Envelope) -> Body:
    if (kind := _BODIES.get(envelope.url)) is None:
        raise Refusal("invalid_url", f"the url {envelope.url!r} is not one of {', '.join(_BODIES)}")
    given = {name: value for name, value in _without_nulls(envelope.body).items() if not _changes_nothing(name, value)}
    if isinstance(given.get("messages"), list):
        given["messages"] = list(map(_without_nulls, given["messages"]))
    try:
        return msgspec.convert(given, kind, strict=False, str_keys=True)  # data frames write 20 as 20.0 or "20"
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`body.")
        if unknown := re.match(r"Object contains unknown field (.*)", message, re.DOTALL):
            raise Refusal("unsupported_parameter", f"openai-batch does not support {unknown[1]}") from error
        raise Refusal("invalid_request", message) from error


def _without_nulls(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if value is not None}


def _changes_nothing(name: str, value: Any) -> bool:
    """Types count: `"logprobs": 0` asks for the chosen token's."""
    off = _TURNED_OFF.get(name)
    return name in _BOOKKEEPING or (type(value) is type(off) and value == off)


def _answer_count(body: Body) -> int:
    if isinstance(body, Embeddings):
        return 1 if isinstance(body.input, str) else len(body.input)
    return body.n * (len(body.prompts()) if isinstance(body, Completion) else 1)


def _all(path: Path) -> Iterator[Request]:
    return (parse(line, number) for number, line in records.numbered_lines(path))


def require_usable(path: Path) -> None:
    """Before a model is loaded: a file with nothing like a request at its top is the wrong file."""
    checks.require(path.is_file(), f"{path} can be read only once: give a regular file")
    first = None
    for request in itertools.islice(_all(path), records.WINDOW):
        if request.is_well_formed:
            return
        first = first or request
    if first is None:
        raise FreeRideError(f"{path} is empty")
    example = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
    raise FreeRideError(f"{path.name}, line {first.line_number}: {first.refusal}; each line must look like {example}")


class Survey:
    """What must be known of the whole file before any shard of it is answered."""

    def __init__(self, path: Path) -> None:
        self.kinds: set[type[Body]] = set()
        self.models: set[str] = set()
        self.unused_fields: set[str] = set()
        self.earlier_lines: dict[int, int] = {}  # from a line to the first that has its custom_id
        count = sum(1 for _ in itertools.islice(records.numbered_lines(path), MOST_REQUESTS + 1))
        checks.require(count <= MOST_REQUESTS, f"{path} is over the limit of {MOST_REQUESTS:,} requests: split it")
        first_lines: dict[str, int] = {}
        for request in _all(path):
            if request.custom_id is not None:
                first_line = first_lines.setdefault(request.custom_id, request.line_number)
                if first_line != request.line_number:
                    self.earlier_lines[request.line_number] = first_line
            if request.body:
                self.kinds.add(type(request.body))
                self.unused_fields.update(request.unused_fields)
                if request.body.model:
                    self.models.add(request.body.model)
