"""The lines of OpenAI's batch output file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freeride.tasks.language.openai_requests import Chat, Refusal, Request


@dataclass(frozen=True)
class Responses:
    """Gives requests their results. Nothing in one depends on when it ran, so a resumed task writes the same file."""

    path: Path
    model: str
    created_s: int

    def refuse(self, request: Request, refusal: Refusal) -> None:
        """OpenAI's readers look for the cause in the response's body, and vLLM's beside the response."""
        error = {"code": refusal.code, "message": f"{self.path.name}, line {request.line_number}: {refusal}"}
        _finish(request, 400, {"error": error | {"type": "invalid_request_error", "param": None}}, error)

    def complete(self, request: Request, choices: list[tuple[str, str]], prompt_tokens: int, new_tokens: int) -> None:
        """A choice is its text and its finish reason."""
        is_chat = isinstance(request.body, Chat)
        listed = []
        for index, (text, reason) in enumerate(choices):
            content = (
                {"message": {"role": "assistant", "content": text, "refusal": None}} if is_chat else {"text": text}
            )
            listed.append({"index": index, **content, "logprobs": None, "finish_reason": reason})
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request.digest}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": self.created_s,
            "model": self.model,
            "choices": listed,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": new_tokens,
                "total_tokens": prompt_tokens + new_tokens,
            },
        }
        _finish(request, 200, body)

    def embed(self, request: Request, vectors: list[Any], tokens: int) -> None:
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        _finish(request, 200, {"object": "list", "data": data, "model": self.model, "usage": usage})


def _finish(request: Request, status_code: int, body: dict[str, Any], error: dict[str, str] | None = None) -> None:
    response = {"status_code": status_code, "request_id": f"req_{request.digest}", "body": body}
    request.result = {"custom_id": request.custom_id, "response": response, "error": error}
