"""Matplotlib figures. Clouds are y up, and are projected from above and to one side."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pcpn_mae.console import escape_text
from pcpn_mae.errors import UserError, import_optional
from pcpn_mae.io import UNLABELLED, atomic_write, make_palette

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

YAW, PITCH = 0.6, 0.4  # of the camera, in radians
MARKERS = "o^sDvP*X<"
MAX_LEGEND_ROWS = 25
PNG_SOFTWARE = "pcpn-mae"  # metadata by which `plot` recognises a file that it may replace


class Panel(NamedTuple):
    points: np.ndarray  # (n, 3)
    labels: np.ndarray | None = None  # without them, points are coloured by depth


def plot_clouds(
    path: Path, rows: Mapping[str, Sequence[Panel]], classes: Sequence[str] = ()
) -> None:
    """A grid with a title for each row. With `classes`, a column shares its first panel's view."""
    first_row = next(iter(rows.values()))
    figure = create_figure(2.1 * len(first_row) + 0.3, 2.1 * len(rows) + 0.3)
    grid = figure.subplots(len(rows), len(first_row), squeeze=False)
    for row, (title, panels) in enumerate(rows.items()):
        grid[row, 0].set_ylabel(title, fontsize=12)
        for column, panel in enumerate(panels):
            reference = first_row[column] if classes else panel
            scatter_cloud(grid[row, column], panel, reference.points, classes)
    if classes:
        labels = [p.labels for panels in rows.values() for p in panels if p.labels is not None]
        add_legend(figure, np.unique(np.concatenate(labels)), classes, "o")
    save_figure(figure, path)


def plot_scene(
    path: Path, points: np.ndarray, labels: Mapping[str, np.ndarray], classes: Sequence[str]
) -> None:
    """One panel for each entry of `labels`."""
    shown = slice(None, None, 1 + len(points) // 200_000)
    figure = create_figure(11, 9)
    for axes, (title, values) in zip(figure.subplots(len(labels), 1), labels.items(), strict=True):
        scatter_cloud(axes, Panel(points[shown], values[shown]), points[shown], classes)
        axes.autoscale(tight=True)  # a street is long and low
        axes.set_title(title)
    add_legend(figure, np.unique(list(labels.values())), classes, "o")
    save_figure(figure, path)


def plot_tsne(
    path: Path, vectors: np.ndarray, labels: np.ndarray, classes: Sequence[str], name: str
) -> None:
    if len(vectors) < 2:
        raise UserError(f"a t-SNE of the {name} needs two test clouds or more")
    TSNE = import_optional("sklearn.manifold", "plots").TSNE
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), max_iter=500, random_state=0)
    embedded, figure = tsne.fit_transform(vectors), create_figure(7.5, 6.5)
    axes, colours = figure.subplots(), get_colours(classes)
    for label in np.unique(labels):
        x, y = embedded[labels == label].T
        marker = MARKERS[label % len(MARKERS)]
        axes.scatter(x, y, s=16, color=colours[label], marker=marker, linewidths=0)
    axes.set(title=f"t-SNE of the {name}", aspect="equal", adjustable="datalim")
    axes.set(xticks=[], yticks=[])
    add_legend(figure, np.unique(labels), classes, MARKERS)
    save_figure(figure, path)


def plot_confusion(path: Path, counts: np.ndarray, classes: Sequence[str]) -> None:
    inches = min(4.5 + 0.2 * len(classes), 30)
    figure = create_figure(inches + 1, inches)
    axes = figure.subplots()
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    font_size = min(10, 30 * inches / len(classes))
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if percentages[row, column] > 55 else "black"
        text = str(counts[row, column])
        axes.text(column, row, text, ha="center", va="center", color=colour, size=0.85 * font_size)
    names = [truncate_name(name) for name in classes]
    axes.set_xticks(range(len(names)), names, rotation=90, size=font_size)
    axes.set_yticks(range(len(names)), names, size=font_size)
    axes.set(xlabel="predicted", ylabel="true")
    figure.colorbar(image, label="% of the true class", shrink=0.6)
    save_figure(figure, path)


def plot_curves(path: Path, logs: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """The losses and scores in each run's log. Several runs get a panel for each metric."""
    panels: dict[str, dict[str, dict[int, float]]] = {}  # by title, legend entry and step
    for run, log in logs.items():
        for record in log:
            for key, value in record.items():
                if key in ("step", "lr") or isinstance(value, dict):
                    continue
                metric = key.replace("_", " ")
                title, entry = "loss" if "loss" in key else "score (%)", metric
                if len(logs) > 1:
                    title, entry = metric, truncate_name(run)
                panels.setdefault(title, {}).setdefault(entry, {})[record["step"]] = value
    if not panels:
        raise UserError("the run's log is empty, so there are no curves to plot")
    figure = create_figure(5.5 * len(panels), 3.8)
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), number)
        lines = [
            axes.plot(list(curve), list(curve.values()), marker="o" if len(curve) < 12 else "")[0]
            for curve in curves.values()
        ]
        axes.set(xlabel="step", ylabel=title)
        if "loss" in title and {"held out loss"} & {*curves, *panels}:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # the default needs mathtext
            axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "1235" else "")
        axes.grid(alpha=0.3, which="both")
        axes.legend(lines, list(curves))
    save_figure(figure, path)


def scatter_cloud(axes: Axes, panel: Panel, reference: np.ndarray, classes: Sequence[str]) -> None:
    """Plot one cloud, in a view that just contains the points of `reference`."""
    cos, sin = math.cos(YAW), math.sin(YAW)
    yaw = np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
    cos, sin = math.cos(PITCH), math.sin(PITCH)
    view = yaw @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
    low, high = (reference @ view).min(0), (reference @ view).max(0)
    projected = (panel.points @ view - (low + high) / 2) / (0.55 * (high - low)[:2].max())
    order = projected[:, 2].argsort()  # far points first
    x, y, z = projected[order].T
    size = 6 if len(reference) < 2000 else 3 if len(reference) < 20_000 else 1
    if panel.labels is None:
        axes.scatter(x, y, size, z, cmap="viridis_r", vmin=-1.3, vmax=1, linewidths=0)
    else:
        axes.scatter(x, y, size, get_colours(classes)[panel.labels[order]], linewidths=0)
    axes.set(xlim=(-1, 1), ylim=(-1, 1), aspect="equal", xticks=[], yticks=[], frame_on=False)


def get_colours(classes: Sequence[str]) -> np.ndarray:
    """A row for each class, then a grey one for the index UNLABELLED."""
    return np.vstack([make_palette(len(classes)) / 255, [0.8, 0.8, 0.8]])


def add_legend(figure: Figure, labels: np.ndarray, classes: Sequence[str], markers: str) -> None:
    """At the right. The figure is widened so that the legend covers nothing."""
    Line2D, colours = import_optional("matplotlib.lines", "plots").Line2D, get_colours(classes)
    handles, names = [], []
    for label in labels:
        marker = markers[label % len(markers)]
        handles.append(Line2D([], [], linestyle="", marker=marker, color=colours[label]))
        names.append("unlabelled" if label == UNLABELLED else truncate_name(classes[label]))
    column_count = math.ceil(len(labels) / min(MAX_LEGEND_ROWS, int(4 * figure.get_figheight())))
    legend = figure.legend(
        handles, names, loc="outside right center", ncols=column_count, frameon=False
    )
    figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def truncate_name(name: str) -> str:
    name = escape_text(name)
    return name if len(name) <= 30 else f"{name[:12]}…{name[-17:]}"


def create_figure(width: float, height: float) -> Figure:
    import_optional("matplotlib", "plots").rcParams["text.parse_math"] = False  # names may have $
    return import_optional("matplotlib.figure", "plots").Figure(
        (width, height), layout="constrained"
    )


def save_figure(figure: Figure, path: Path) -> None:
    file_format = path.suffix[1:].lower()
    options: dict[str, Any] = (
        {"metadata": {"Software": PNG_SOFTWARE}} if file_format == "png" else {}
    )
    with atomic_write(path) as file:
        figure.savefig(file, format=file_format, dpi=110, **options)
    logger.info("saved %s", path)
