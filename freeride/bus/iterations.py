"""Which of the trainer's iterations are lent. Only its number decides, so every rank and node agrees."""

import itertools

PPM = 1_000_000
# The rest, one in 89, are the controls that the slowdown is measured against.
MOST_LENT_PPM = 988_800
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def is_lent(number: int, lent_ppm: int) -> bool:
    """Multiples of the golden ratio spread any share evenly, and fall in step with no period of the trainer's.

    A smaller share lends a subset of a larger one's iterations. 0 stands for no budget, and lends all.
    """
    return not lent_ppm or (number * _GOLDEN_RATIO_64 % 2**64) * PPM >> 64 < lent_ppm


def next_not_lent(number: int, lent_ppm: int) -> int:
    """The first after `number`, under a budget. It is at most 144 further on."""
    return next(later for later in itertools.count(number + 1) if not is_lent(later, lent_ppm))


def is_control(number: int) -> bool:
    return not is_lent(number, MOST_LENT_PPM)
