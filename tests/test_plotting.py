import os
from pathlib import Path

import numpy as np
from conftest import make_room, save_array, write_shapes

from pcpn_mae import figures, plotting


def test_every_figure_after_a_run_and_from_plot(cli):
    os.rename(f"{write_shapes('set')}/rod", r"set/$\oops$")  # invalid as mathtext
    os.rename("set/ball", os.fsdecode(b"set/caf\xe9"))  # invalid as UTF-8
    flags = "--steps", 2, "--figures", "--data", "set", "--out"
    cli.train("classify", *flags, "c", "--no-scan-recipe")
    cli.train("pretrain", *flags, "p", "--objective", "mae")
    for i in range(5):
        save_array(f"parts/{i}.npy", np.column_stack(make_room(200, i)))
    cli.train("segment", *flags, "s", "--data", "parts", "--pose", "fixed")
    assert {path.as_posix() for path in Path().glob("?/*.png")} == {
        "c/curves.png", "c/confusion.png", "c/logits.png",
        "p/curves.png", "p/reconstruction.png", "s/curves.png", "s/segmentation.png"
    }  # fmt: skip
    arguments = ["", "", "", "c p", *["p --data set"] * 2, *["c --data set"] * 2, "s --data parts"]
    for figure, line in zip(figures.FIGURES, arguments, strict=True):
        cli.eval("plot", figure, *line.split())
        assert Path(f"runs/{figure}.png").stat().st_size > 5000


def test_figure_of_a_single_room_shows_all_of_it(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(plotting, "plot_scene", lambda *arguments: calls.append(arguments))
    np.save("room.npy", np.column_stack(make_room(3000, 0)))
    cli.train("segment", "--data", "room.npy", "--steps", 1, "--figures", "--out", "run")
    cli.eval("plot", "segmentation", "run", "--data", "room.npy")
    assert len(calls) == 2
    for _, points, labels, _ in calls:
        assert len(points) == len(labels["predicted"]) == 3000
        assert np.array_equal(labels["truth"], points[:, 1] > points[:, 1].mean())


def test_long_legend_does_not_cover_the_plot(monkeypatch):
    saved = []
    monkeypatch.setattr(plotting, "save_figure", lambda figure, path: saved.append(figure))
    names = [f"a rather long class {i}" for i in range(200)]
    vectors = np.random.default_rng(0).normal(size=(200, 4))
    plotting.plot_tsne(Path(), vectors, np.arange(200), names, "features")
    [figure] = saved
    figure.draw_without_rendering()
    plot, legend = figure.axes[0].get_window_extent(), figure.legends[0].get_window_extent()
    assert plot.x1 <= legend.x0 and plot.width > 6 * figure.dpi
    assert legend.x1 <= figure.bbox.x1 and 0 <= legend.y0 < legend.y1 <= figure.bbox.y1
