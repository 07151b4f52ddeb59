"""One prompt to continue, how its tokens are chosen, and the text that they make."""

import bisect
from dataclasses import dataclass, field
from typing import Any

STOP_CHECK_INTERVAL = 8


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. A `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: str = ""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def is_random(self) -> bool:
        return self.temperature > 1e-5  # dividing by less could overflow

    @property
    def adjusts_single_tokens(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)


@dataclass
class Sequence:
    prompt: list[int]
    most_new_tokens: int
    sampling: Sampling
    stops: tuple[str, ...] = ()
    is_reply: bool = False  # its text stands alone, and does not run on from the prompt's
    decoder_start: list[int] = field(default_factory=list)  # what a model with an encoder puts before the new tokens
    new_tokens: list[int] = field(default_factory=list)


class Texts:
    """Turns the new tokens of a model's sequences into text."""

    def __init__(self, tokenizer: Any, end_tokens: set[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens

    def of(self, sequence: Sequence, new_tokens: list[int]) -> str:
        """A continuation is decoded behind its prompt, since some tokenizers drop the space at the start of a text."""
        alone = self._decode(sequence.decoder_start + new_tokens)
        if sequence.is_reply:
            return alone
        start, whole = self._decode(sequence.prompt), self._decode(sequence.prompt + new_tokens)
        return whole[len(start) :] if whole.startswith(start) else alone

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def has_passed_a_stop(self, sequence: Sequence, new_tokens: list[int]) -> bool:
        """Decoding is slow, so it looks only now and then, and first at the last few tokens. It may be late."""
        if not sequence.stops or len(new_tokens) % STOP_CHECK_INTERVAL:
            return False
        reach = STOP_CHECK_INTERVAL + max(len(stop.encode()) for stop in sequence.stops)
        tail = self._decode(new_tokens[-reach:])
        return any(stop in tail for stop in sequence.stops) and self._has_a_stop(sequence, new_tokens)

    def _has_a_stop(self, sequence: Sequence, new_tokens: list[int]) -> bool:
        text = self.of(sequence, new_tokens)
        return any(stop in text for stop in sequence.stops)

    def ending(self, sequence: Sequence) -> tuple[str, int, bool]:
        """The text before the first stop string or end token, the tokens that it took, and whether it met one."""
        tokens = sequence.new_tokens
        has_ended = tokens[-1] in self._end_tokens
        visible = tokens[:-1] if has_ended else tokens
        text = self.of(sequence, visible)
        if not any(stop in text for stop in sequence.stops):
            return text, len(tokens), has_ended
        count = bisect.bisect(range(len(visible)), False, key=lambda count: self._has_a_stop(sequence, visible[:count]))
        text = self.of(sequence, visible[:count])
        return text[: min(text.index(stop) for stop in sequence.stops if stop in text)], count, True
