"""Renders the charts of a report as SVG. Unless a function says otherwise, it takes fractions and draws percent."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

type Series = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]
"""The x and y values of one line, each of shape [N]."""

_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser renders the text, so every writing system works
    "svg.hashsalt": "thz",  # deterministic element IDs
    "text.parse_math": False,  # a class may be named $x$
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6eaf0",
    "axes.axisbelow": True,
    "legend.frameon": False,
}
_BLUE = "#2563a8"
_RED = "#c0392b"
_WIDTH_INCHES = 4.6
_MAX_LEGEND_ENTRIES = 24
_MAX_LEGEND_COLUMNS = 6
_LEGEND_WIDTH_CHARS = 58
_LEGEND_HANDLE_WIDTH_CHARS = 6
_LEGEND_ROW_HEIGHT_INCHES = 0.2
_MAX_POINTS_WITH_MARKERS = 39


@contextlib.contextmanager
def _open_axes(svg: io.BytesIO, height_inches: float = 3.5, polar: bool = False) -> Iterator[Any]:
    """Yields the axes of a new figure, and writes the figure to `svg` on exit."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
        yield figure.add_subplot(polar=polar)
        figure.savefig(svg, format="svg", metadata={"Date": None})


def _truncate_text(text: str, max_length: int = 24) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str], title: str = "") -> None:
    """Adds a legend below the axes and makes the figure taller to fit it. A single series gets no legend."""
    if len(names) <= 1:
        return
    entries = [_truncate_text(name, max_length=40) for name in names[:_MAX_LEGEND_ENTRIES]]
    column_width = max(map(len, entries)) + _LEGEND_HANDLE_WIDTH_CHARS
    column_count = max(1, min(_MAX_LEGEND_COLUMNS, _LEGEND_WIDTH_CHARS // column_width))
    row_count = math.ceil(len(entries) / column_count) + (1 if title else 0)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_HEIGHT_INCHES * row_count)
    figure.legend(
        handles[:_MAX_LEGEND_ENTRIES],
        entries,
        loc="outside lower center",
        ncols=column_count,
        title=title,
        fontsize=9,
        title_fontsize=9,
        handlelength=1.2,
        columnspacing=1,
    )


def plot_lines(
    series: Mapping[str, Series],
    x_label: str,
    y_label: str,
    *,
    legend_title: str = "",
    sequential_colours: bool = False,
    x_scale: float = 100,
    **line_style: Any,
) -> bytes:
    """Returns a line chart.

    Args:
      series: the lines, by legend entry.
      x_label: the title of the x axis.
      y_label: the title of the y axis.
      legend_title: the title of the legend.
      sequential_colours: colour the lines from dark to light, for series that have an order.
      x_scale: the factor for x values. Pass 1 for values that are not to be drawn in percent.
      **line_style: passed to `Axes.plot`.
    """
    if sequential_colours:
        colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(series)))
    else:
        palette = matplotlib.colormaps["tab20"].colors  # type: ignore[attr-defined]
        colours = palette[::2] + palette[1::2]  # the ten dark shades first
    svg = io.BytesIO()
    with _open_axes(svg, height_inches=3.3) as axes:
        handles = []
        for index, (x, y) in enumerate(series.values()):
            colour = colours[index % len(colours)]
            handles += axes.plot(x_scale * np.asarray(x), 100 * np.asarray(y), color=colour, **line_style)
        axes.set(xlabel=x_label, ylabel=y_label)
        _add_legend(axes.figure, handles, list(series), legend_title)
    return svg.getvalue()


def plot_roc_curves(
    curves: Mapping[str, Series],
    negative_count: int,
    operating_point: tuple[float, float],
    x_label: str = "false alarms (Pfa), %",
    y_label: str = "threats detected (Pd), %",
) -> bytes:
    """Returns a chart of Pd against Pfa.

    Args:
      curves: (Pfa, Pd) by legend entry.
      negative_count: the number of negatives. The Pfa axis is logarithmic down to the decade of 1 / `negative_count`,
        and linear from there to 0.
      operating_point: the (Pfa, Pd) to mark with a dot.
      x_label: the title of the Pfa axis.
      y_label: the title of the Pd axis.
    """
    min_exponent = min(0, math.floor(math.log10(100 / max(negative_count, 1))))
    ticks = [0, *(10.0**exponent for exponent in range(min_exponent, 3))]
    svg = io.BytesIO()
    with _open_axes(svg) as axes:
        handles = []
        for pfa, pd in curves.values():
            handles += axes.plot(100 * np.asarray(pfa), 100 * np.asarray(pd), drawstyle="steps-post")
        axes.plot(100 * operating_point[0], 100 * operating_point[1], "o", color=_RED, clip_on=False)
        axes.set_xscale("symlog", linthresh=ticks[1], linscale=0.3, subs=range(2, 10))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 100), ylim=(0, 102))
        _add_legend(axes.figure, handles, list(curves))
    return svg.getvalue()


def plot_radar(class_names: Sequence[str], series: Mapping[str, Sequence[float]]) -> bytes:
    """Returns a radar chart with an axis for each class. `series` holds one value per class, by legend entry."""
    angles = np.linspace(0, 2 * np.pi, len(class_names) + 1)
    svg = io.BytesIO()
    with _open_axes(svg, height_inches=4.2, polar=True) as axes:
        handles = []
        for values in series.values():
            closed_polygon = np.append(values, values[:1])
            handles += axes.plot(angles, 100 * closed_polygon, ".-")
        axes.set_xticks(angles[:-1], [textwrap.fill(_truncate_text(name), 10) for name in class_names], fontsize=9)
        axes.tick_params(axis="x", pad=14)
        axes.set(ylim=(0, 100), theta_offset=np.pi / 2, theta_direction=-1)
        axes.set_rlabel_position(180 / max(len(class_names), 1))
        axes.tick_params(axis="y", labelsize=8, labelcolor="#5a6575")
        _add_legend(axes.figure, handles, list(series))
    return svg.getvalue()


def plot_bars(names: Sequence[str], values: Sequence[float], bar_labels: Sequence[str], x_label: str) -> bytes:
    """Returns a horizontal bar chart. `values` are drawn unscaled, and `bar_labels` at the ends of the bars."""
    svg = io.BytesIO()
    with _open_axes(svg, height_inches=1 + 0.27 * len(names)) as axes:
        bars = axes.barh(range(len(names)), values, color=_BLUE)
        axes.bar_label(bars, bar_labels, padding=3, fontsize=9)
        axes.set_yticks(range(len(names)), [_truncate_text(name) for name in names])
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set(xlabel=x_label)
    return svg.getvalue()


def plot_training_curves(series: Mapping[str, Series], y_label: str, round_start_steps: Mapping[int, int]) -> bytes:
    """Returns a chart of unscaled values against the step, with a dotted line at the start of each mining round."""
    svg = io.BytesIO()
    with _open_axes(svg, height_inches=3.3) as axes:
        handles = []
        for steps, values in series.values():
            handles += axes.plot(steps, values, ".-" if len(steps) <= _MAX_POINTS_WITH_MARKERS else "-")
        _add_legend(axes.figure, handles, list(series))
        for round_number, step in round_start_steps.items():
            axes.axvline(step, color=_RED, linestyle=":")
            axes.annotate(f" {round_number}", (step, 1), xycoords=("data", "axes fraction"), va="top", color=_RED)
        axes.set(xlabel="step", ylabel=y_label, xlim=(0, None), ylim=(0, None))
    return svg.getvalue()
