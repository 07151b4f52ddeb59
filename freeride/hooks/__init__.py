"""What runs inside the trainer."""

from freeride.hooks.attachment import attach
from freeride.hooks.manual import bubble, step

__all__ = ["attach", "bubble", "step"]
