"""A timeline as a picture, with a row for each stage."""

import math

from freeride.schedule.simulator import Timeline

_COLOURS = {"F": "#4c78a8", "B": "#d9730d", "W": "#3f8f4a", "bubble": "#e6e6e6"}
_MARGIN_PX, _PLOT_PX, _ROW_PX, _DIGIT_PX = 64, 1100, 26, 7


def text(timeline: Timeline, columns: int) -> str:
    """Each character shows what its stage does at that character's middle. Odd micro-batches are in lower case."""
    label_width = len(f"stage {timeline.stages - 1} ")
    most_cells = max(columns - label_width, 20)
    cell_ms = _round_up(timeline.iteration_ms / most_cells)
    rows = [["."] * max(1, round(timeline.iteration_ms / cell_ms)) for _ in range(timeline.stages)]
    for op in timeline.ops:
        first, stop = round(op.start_ms / cell_ms), round(op.end_ms / cell_ms)
        rows[op.stage][first:stop] = (op.kind.lower() if op.micro_batch % 2 else op.kind) * (stop - first)
    lines = [f"{f'stage {stage}':{label_width}}{''.join(row)}" for stage, row in enumerate(rows)]
    legend = f"F forward, B backward, W weights, . bubble; a character is {cell_ms:g} ms"
    return "\n".join([*lines, " " * label_width + legend])


def svg(timeline: Timeline) -> str:
    px_per_ms = _PLOT_PX / max(timeline.iteration_ms, 1e-9)
    axis_px = _ROW_PX * (timeline.stages + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_PLOT_PX + 2 * _MARGIN_PX} {axis_px + _ROW_PX}"'
        ' font-family="sans-serif" font-size="12" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        _label(_PLOT_PX - 20, 0, f"{timeline.iteration_ms:,.1f} ms, {timeline.bubble_share:.1%} bubbles"),
    ]
    for index, kind in enumerate(_COLOURS):
        parts += [_box(_MARGIN_PX + 60 * index, 0, 54, kind), _label(_MARGIN_PX + 60 * index + 27, 0, kind, kind)]
    for stage in range(timeline.stages):
        top_px = _ROW_PX * (stage + 1)
        parts += [_label(_MARGIN_PX / 2, top_px, f"stage {stage}"), _box(_MARGIN_PX, top_px, _PLOT_PX, "bubble")]
    for op in timeline.ops:
        left_px, width_px = _MARGIN_PX + op.start_ms * px_per_ms, (op.end_ms - op.start_ms) * px_per_ms
        top_px, name = _ROW_PX * (op.stage + 1), str(op.micro_batch)
        parts.append(_box(left_px, top_px, width_px - min(1, width_px / 10), op.kind))
        if width_px > _DIGIT_PX * len(name):
            parts.append(_label(left_px + width_px / 2, top_px, name, op.kind))
    tick_ms = _round_up(timeline.iteration_ms / 10)
    for tick in range(int(timeline.iteration_ms / tick_ms) + 1):
        parts.append(_label(_MARGIN_PX + tick * tick_ms * px_per_ms, axis_px, f"{tick * tick_ms:g} ms"))
    return "\n".join([*parts, "</svg>\n"])


def _box(left_px: float, top_px: float, width_px: float, kind: str) -> str:
    place = f'x="{left_px:.2f}" y="{top_px + 2}" width="{width_px:.3f}" height="{_ROW_PX - 4}"'
    return f'<rect {place} fill="{_COLOURS[kind]}"/>'


def _label(middle_px: float, top_px: float, words: str, on: str = "bubble") -> str:
    return f'<text x="{middle_px:.2f}" y="{top_px + 17}" fill="{"black" if on == "bubble" else "white"}">{words}</text>'


def _round_up(time_ms: float) -> float:
    """To a length that is easy to count in."""
    time_ms = max(time_ms, 1e-9)
    power = 10.0 ** math.floor(math.log10(time_ms))
    return next((factor * power for factor in (1, 2, 2.5, 5) if factor * power >= time_ms), 10 * power)
