"""Draws panels of bars, and curves. matplotlib is imported only when it draws."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from shardline.bench.report.table import number
from shardline.inputs.datafile import check_writable
from shardline_core.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Bbox

COLORS = ("#2a6fb0", "#e8a33d")
FORMATS = (".png", ".svg", ".pdf")


class Series(Struct, frozen=True):
    name: str
    values: Sequence[float | None]
    deviations: Sequence[float | None] = ()


class Panel(Struct, frozen=True):
    title: str
    unit: str
    categories: Sequence[str]
    series: Sequence[Series]


class Point(Struct, frozen=True):
    x: float
    y: float
    label: str
    kind: str  # one of its curve's two


class Curve(Struct, frozen=True):
    title: str
    x_unit: str
    y_unit: str
    kinds: tuple[str, str]  # of points that are drawn filled, and hollow
    points: Sequence[Point]


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SetupError(f"--plot {path} must end in one of {', '.join(FORMATS)}.")
    check_writable("--plot", path)


def draw(path: Path, title: str, panels: Sequence[Panel | Curve]) -> None:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = 2 if len(panels) in (2, 4) else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    bars = max(len(each.categories) * (len(each.series) + 0.5) if isinstance(each, Panel) else 19 for each in panels)
    with rc_context({"text.parse_math": False, "font.size": 9}):
        size = (max(7, 4.6 * columns), min(100, 0.5 + rows * (1.1 + 0.17 * bars)))
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(title, fontweight="bold", wrap=True)
        for index, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.spines[["top", "right"]].set_visible(False)
            if isinstance(panel, Panel):
                _draw_panel(axes, panel)
            else:
                _draw_curve(axes, panel)
        named = {name: bar for axes in figure.axes for bar, name in zip(*axes.get_legend_handles_labels(), strict=True)}
        if named:
            figure.legend(named.values(), named.keys(), loc="outside lower center", ncols=len(named), frameon=False)
        for axes, panel in zip(figure.axes, panels, strict=True):
            if isinstance(panel, Curve):
                _label_curve(axes, panel)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise SetupError(f"--plot {path} cannot be written: {error.strerror}.") from error


def _draw_panel(axes: "Axes", panel: Panel) -> None:
    height = 0.8 / len(panel.series)
    for index, series in enumerate(panel.series):
        bars = axes.barh(
            [place - 0.4 + height * (index + 0.5) for place in range(len(panel.categories))],
            [value or 0 for value in series.values],
            height,
            xerr=[value or 0 for value in series.deviations] or None,
            label=series.name,
            color=COLORS[index % len(COLORS)] if series.name else "#5b8a72",
            error_kw={"linewidth": 1},
        )
        axes.bar_label(bars, [number(value) for value in series.values], padding=3, fontsize=8)
    axes.set_yticks(range(len(panel.categories)), panel.categories)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlim(left=0)
    axes.set(title=panel.title, xlabel=panel.unit)


def _draw_curve(axes: "Axes", curve: Curve) -> None:
    axes.plot([point.x for point in curve.points], [point.y for point in curve.points], color="0.75", linewidth=1)
    for kind, color, fill in zip(curve.kinds, COLORS, (COLORS[0], "white"), strict=True):
        if points := [(point.x, point.y) for point in curve.points if point.kind == kind]:
            axes.plot(*zip(*points, strict=True), "o", color=color, markerfacecolor=fill, label=kind)
    axes.set_xlim(0, 1.15 * max((point.x for point in curve.points), default=1))
    axes.set_ylim(0, 1.1 * max((point.y for point in curve.points), default=1))
    axes.set(title=curve.title, xlabel=curve.x_unit, ylabel=curve.y_unit)


def _label_curve(axes: "Axes", curve: Curve) -> None:
    """Labels the points that have room, starting with the two on either side of the limit."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    filled, hollow = ([point for point in curve.points if point.kind == kind] for kind in curve.kinds)
    taken: list[Bbox] = []
    for points, offset, side in ((filled[::-1], (5, 4), "left"), (hollow, (-5, -10), "right")):
        for point in points:
            label = axes.annotate(point.label, (point.x, point.y), offset, textcoords="offset points", ha=side, size=8)
            label.set_in_layout(False)
            if (box := label.get_window_extent().padded(1)).count_overlaps(taken):
                label.remove()
            else:
                taken.append(box)
