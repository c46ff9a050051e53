"""Slots against time, as SVG: the colour is the type, and its strength the state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape

from ray_slots.cli.output import printable
from ray_slots.model.lifecycle import Event, State

_TYPE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STRENGTH = {State.STARTING: 0.45, State.RUNNING: 1.0, State.DRAINING: 0.7, State.STOPPING: 0.25}
_IDLE_COLOURS = {
    State.CACHED: "#d9dee3",
    State.COOLING: "#a9b4bf",
    State.BUSY: "#f0e442",
    State.CORDONED: "#555555",
    State.QUARANTINED: "#8b0000",
}
_WIDTH, _ROW, _MARGIN = 900, 24, 12
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400, 604800, 2592000)


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(printable(words))}</text>'


def _box(x: float, y: float, width: float, colour: str, strength: float, title: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{max(width, 0.5):.1f}" height="{_ROW - 8}"'
        f' fill="{colour}" fill-opacity="{strength}">'
        f"<title>{escape(printable(title))}</title></rect>"
    )


def draw(slots: Sequence[str], events: Sequence[Event], now: float) -> str:
    events = [event for event in events if event.slot in slots]
    first = events[0].time if events else now
    # Up to now if something is still going on; otherwise a long-gone run would be a sliver.
    latest = {event.slot: event for event in events}
    ongoing = any(event.target in _STRENGTH for event in latest.values())
    span = max(1.0, (now if ongoing or not events else events[-1].time) - first)
    left = 2 * _MARGIN + 7 * max(map(len, slots), default=0)
    scale = (_WIDTH - left - 2 * _MARGIN) / span
    types = dict.fromkeys(event.node_type for event in events if event.target in _STRENGTH)
    colours = dict(zip(types, itertools.cycle(_TYPE_COLOURS)))
    bottom = _MARGIN + _ROW * len(slots)
    step = next((step for step in _STEPS if span / step <= 10), span / 10)
    unit, size = next(
        (u, s) for u, s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if step >= s
    )
    parts = []
    for tick in range(int(span / step) + 1):
        x = left + tick * step * scale
        parts.append(f'<path d="M{x:.1f} {_MARGIN}V{bottom}" stroke="#e6e6e6"/>')
        parts.append(_text(x, bottom + 14, f"{tick * step / size:.0f} {unit}", "middle"))
    for row, slot in enumerate(slots):
        y = _MARGIN + row * _ROW
        parts.append(_text(_MARGIN, y + 12, slot))
        own = [event for event in events if event.slot == slot]
        for event, end in zip(
            own, [*(later.time for later in own[1:]), first + span], strict=False
        ):
            live = event.target in _STRENGTH
            colour = colours[event.node_type] if live else _IDLE_COLOURS.get(event.target)
            if colour:
                x, width = left + (event.time - first) * scale, (end - event.time) * scale
                title = f"{event.target.value}: {event.cause}"
                parts.append(_box(x, y, width, colour, _STRENGTH.get(event.target, 1), title))
    seen = {event.target for event in events}
    legend = [(str(name), colour, 1.0) for name, colour in colours.items()]
    legend += [(s.value, _TYPE_COLOURS[0], v) for s, v in _STRENGTH.items() if s in seen and v < 1]
    legend += [(s.value, colour, 1.0) for s, colour in _IDLE_COLOURS.items() if s in seen]
    x, y = left, bottom + 28
    for name, colour, strength in legend:
        if x + 40 + 7 * len(name) > _WIDTH:
            x, y = left, y + _ROW
        parts += [_box(x, y, 16, colour, strength, name), _text(x + 21, y + 12, name)]
        x += 40 + 7 * len(name)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + _ROW + 4}"'
        ' font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
