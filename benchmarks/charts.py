"""Charts drawn from results."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from .results import Result, Row
from .tables import ratio, title
from .targets import BOTH, FORWARD, total_us

_OURS, _RIVAL, _FLOOR, _THIRD = "#1f6fc5", "#e08a2e", "#444444", "#3a9d6e"
_HEADLINE_JOBS = ("half", "interleaved", "partial", "mla", "norm", "qkv", "qkv-norm")


def headline_rows(core: Result) -> list[Row]:
    return [row for row in core["rows"] if row["job"] in _HEADLINE_JOBS and "times" in row]


def _save(figure: Figure, result: Result, heading: str, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{heading}\n{result['device']}" + " (smoke run)" * result["smoke"], fontsize=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, metadata={"Software": None})


def headline(core: Result, path: Path) -> None:
    rows = headline_rows(core)
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(rows))
    ours, jnp, copy = (
        np.array([total_us(row["times"], BOTH, name) for row in rows], float) for name in ("ours", "jnp", "copy")
    )
    bars = axes.barh(places - 0.19, jnp, 0.36, color=_RIVAL, label="fastest jax.numpy")
    axes.bar_label(bars, [f"{us:,.0f}" for us in jnp], padding=3, fontsize=9)
    bars = axes.barh(places + 0.19, ours, 0.36, color=_OURS, label="jax_rope")
    labels = [f"{us:,.0f}  ({speedup:.2f}x)" for us, speedup in zip(ours, jnp / ours, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.vlines(copy, places - 0.44, places + 0.44, color=_FLOOR, label="a copy of the same bytes")
    axes.set_yticks(places, [title(row) for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("device microseconds, forward plus backward (shorter is better)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, core, "RoPE in bfloat16", path)


def _sweep_panel(axes: Axes, rows: list[Row]) -> None:
    colours = {"bfloat16": _OURS, "float16": _THIRD, "float32": _RIVAL}
    series = dict.fromkeys((row["dtype"], row["layout"], phase) for row in rows for phase in row["times"])
    for dtype, layout, phase in series:
        line = [row for row in rows if (row["dtype"], row["layout"]) == (dtype, layout)]
        axes.plot(
            [row["tokens"] for row in line],
            np.array([ratio(row, phase, "jnp", "ours") for row in line], float),
            "-" if layout == "bshd" else "--",
            marker=".",
            linewidth=1.2,
            color=colours[dtype] if phase == FORWARD else "#8d4fb3",
            label=f"{dtype} {layout}" + ("" if phase == FORWARD else f", {phase}"),
        )
    axes.axhline(1, color=_FLOOR, linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set_xticks([1, 64, 1024, 2**17], ["1", "64", "1k", "128k"])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def sweep(result: Result, path: Path) -> None:
    rows = [row for row in result["rows"] if "times" in row]
    figure = Figure((11, 5.6), layout="constrained")
    panels = figure.subplots(2, 5, sharex=True, sharey=True).ravel()
    for axes, model in zip(panels, dict.fromkeys(row["model"] for row in rows), strict=False):
        _sweep_panel(axes, [row for row in rows if row["model"] == model])
        axes.set_title(model, fontsize=10)
    for axes in panels[5:]:
        axes.set_xlabel("tokens")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    _save(figure, result, "Speed-up over the fastest jax.numpy spelling (below 1x, jax_rope is slower)", path)


def accuracy(result: Result, path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    styles = {"native": (_OURS, "-"), "xla": (_THIRD, "--"), "float32": (_RIVAL, "-")}
    for row in result["rows"]:
        if "max_error" in row:
            colour, dashes = styles[row["job"]]
            axes.loglog(row["positions_below"], row["max_error"], dashes, color=colour, label=title(row))
    axes.set_xlabel("position")
    axes.set_ylabel("largest error in cos and sin")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    _save(figure, result, "Error against position, Llama 3 frequencies", path)
