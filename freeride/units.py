"""Sizes, durations and shares as people type them."""

import re

from freeride.errors import FreeRideError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([KMGT])(?:I?B)?|B?)", re.IGNORECASE)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*(ms|s|m|h|d|)")
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size_bytes(text: str | int) -> int:
    """K, M, G and T are powers of 1024. A bare number is bytes."""
    match = _SIZE.fullmatch(str(text).strip())
    size_bytes = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if not 2**20 <= size_bytes < 2**60:
        raise FreeRideError(f"{text!r} is not a memory size: give 1M or more, with a unit, such as 512M or 8G")
    return size_bytes


def parse_duration_s(text: str | float) -> float:
    match = _DURATION.fullmatch(f"{text:f}" if isinstance(text, float) else str(text).strip())
    if not match:
        raise FreeRideError(f"{text!r} is not a duration: give seconds, or a number with a unit, such as 90s or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def parse_share(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(%?)", text.strip())
    share = float(match[1]) / (100 if match[2] else 1) if match else 0
    if not match or share == 0 or (share >= 1 and not match[2]):
        raise FreeRideError(f"{text!r} is not a share: give one above zero, such as 1% or 0.01")
    return share


def format_size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f}G" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f}M"


def format_steps(steps: int, total: int | None) -> str:
    return f"{steps}/{total}" if total else str(steps)
