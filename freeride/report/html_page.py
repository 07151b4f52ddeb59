"""One page that needs no other file and no network. Its policy lets no script run but its own."""

import base64
import hashlib
import html
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from freeride.report.wording import Summary, Table, duration, moment
from freeride.store.history_reader import Device, Run, Work

TASK_COLOURS = 6
OTHER_TASKS = "side other-tasks"
TRAINER_KEYS = [("training", "training"), ("bubble", "bubble")]
BUBBLES_AT_FIRST = 24


def _text(value: object) -> str:
    text = "-" if value is None else str(value)
    return html.escape("".join(character if character.isprintable() else "\ufffd" for character in text))


def _table(table: Table) -> str:
    rows = ["".join(f"<th>{_text(name.capitalize())}</th>" for name in table.header)]
    rows += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in table.rows]
    return '<div class="wide"><table>' + "".join(f"<tr>{row}</tr>" for row in rows) + "</table></div>"


def _box(x: float, width: float, top: float, height: float) -> str:
    return f"M{x:.3f} {top:.3f}h{width:.3f}v{height:.3f}h{-width:.3f}z"


def _lane(device: Device, shapes: dict[str, list[str]], width: float) -> str:
    paths = "".join(f'<path class="{kind}" d="{"".join(boxes)}"/>' for kind, boxes in shapes.items())
    label = _text(device.label)
    drawing = f'<svg viewBox="0 0 {width:.3f} 1" preserveAspectRatio="none" role="img" aria-label="{label}">'
    return f'<div class="lane"><span>{label}</span>{drawing}{paths}</svg></div>'


def _legend(keys: list[tuple[str, str]]) -> str:
    """Each key is a name and the class that colours it."""
    items = "".join(f'<li><i class="{kind}"></i>{_text(name)}</li>' for name, kind in keys)
    return f'<ul class="legend">{items}</ul>'


def _task_colours(devices: list[Device]) -> dict[str, str]:
    """The classes of the newest tasks that are drawn, by name."""
    drawn: list[Work] = []
    for device in devices:
        numbers = {number for bubble in device.bubbles for number, _ in bubble.used_us}
        drawn += [task for task in device.tasks if task.number in numbers]
    names = dict.fromkeys(task.name for task in sorted(drawn, key=lambda task: task.id, reverse=True))
    return {name: f"side task{index}" for index, name in enumerate(list(names)[:TASK_COLOURS])}


def _close_up(devices: list[Device]) -> str:
    """Its unit is a millisecond."""
    origin_us = min(device.bubbles[0].open_us - device.bubbles[0].busy_before_us for device in devices)
    whole_ms = (max(d.bubbles[-1].open_us + d.bubbles[-1].length_us for d in devices) - origin_us) / 1e3
    colours = _task_colours(devices)
    lanes, has_other_tasks = [], False
    for device in devices:
        shapes: dict[str, list[str]] = defaultdict(list)
        for bubble in device.bubbles:
            open_ms, busy_ms = (bubble.open_us - origin_us) / 1e3, bubble.busy_before_us / 1e3
            shapes["training"].append(_box(open_ms - busy_ms, busy_ms, 0, 1))
            shapes["bubble"].append(_box(open_ms, bubble.length_us / 1e3, 0, 1))
            for number, start_us, length_us in bubble.leases():
                colour = colours.get(device.task_name(number), OTHER_TASKS)
                shapes[colour].append(_box((start_us - origin_us) / 1e3, length_us / 1e3, 0.18, 0.64))
        lanes.append(_lane(device, shapes, whole_ms))
        has_other_tasks |= OTHER_TASKS in shapes
    # It opens on the middle of the side work, where there is any.
    busiest = max(devices, key=lambda device: sum(1 + 10 * bool(each.used_us) for each in device.bubbles)).bubbles
    lent = [index for index, bubble in enumerate(busiest) if bubble.used_us] or range(len(busiest))
    shown = busiest[max(0, lent[len(lent) // 2] - BUBBLES_AT_FIRST // 2) :][:BUBBLES_AT_FIRST]
    start_ms = (shown[0].open_us - origin_us) / 1e3
    span_ms = (shown[-1].open_us + shown[-1].length_us - shown[0].open_us) / 1e3
    keys = [*TRAINER_KEYS, *colours.items()]
    if has_other_tasks:
        keys.append(("other tasks", OTHER_TASKS))
    return (
        f'<div class="close-up" data-whole="{whole_ms}" data-start="{start_ms}" data-span="{span_ms}">'
        f'{_legend(keys)}{"".join(lanes)}<div class="axis"></div><div class="controls">'
        '<label>Zoom <input class="zoom" type="range" min="0" max="1" step="any"></label>'
        '<label>Position <input class="position" type="range" min="0" max="1" step="any"></label></div></div>'
    )


def _whole_run(device: Device) -> str:
    shapes: dict[str, list[str]] = defaultdict(list)
    at_s = 0.0
    for part in (part for part in device.slices if part.trained_ns):
        width_s = part.trained_ns / 1e9
        shapes["training"].append(_box(at_s, width_s, 0, 1))
        for kind, length_ns in (("bubble", part.bubble_ns), ("all-tasks", part.used_ns)):
            share = min(1.0, length_ns / part.trained_ns)
            shapes[kind].append(_box(at_s, width_s, 1 - share, share))
        at_s += width_s
    return _lane(device, shapes, at_s)


def _timelines(run: Run) -> str:
    if not (devices := [device for device in run.devices if device.bubbles]):
        return ""
    trained = duration(max(device.totals["trained_ns"] for device in devices) / 1e9)
    return (
        f"<section><h2>{_text(run.node)}, until {_text(moment(run.updated_ns / 1e9))}</h2>{_close_up(devices)}"
        f'<h3>Shares of training, bubbles and all side work, over {trained}</h3><div class="whole-run">'
        f"{_legend([*TRAINER_KEYS, ('all side work', 'all-tasks')])}{''.join(map(_whole_run, devices))}</div></section>"
    )


def _source(name: str) -> tuple[str, str]:
    """A file's text, and what allows it in the page's policy."""
    text = resources.files("freeride.report").joinpath(name).read_text()
    return text, f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(title: str, summary: Summary, runs: Sequence[Run]) -> str:
    (style, style_hash), (script, script_hash) = _source("page.css"), _source("page.js")
    policy = f"default-src 'none'; style-src {style_hash}; script-src {script_hash}"
    parts = [f"<h1>{_text(title)}</h1>", *(f'<p class="headline">{_text(line)}</p>' for line in summary.headline)]
    timelines = list(filter(None, map(_timelines, runs)))
    parts += [*timelines[:1], *map(_table, summary.tables)]
    parts += [*(f'<p class="note">{_text(line)}</p>' for line in summary.notes), *timelines[1:]]
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{_text(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>\n'
        f"<body>{''.join(parts)}<script>{script}</script></body></html>\n"
    )
