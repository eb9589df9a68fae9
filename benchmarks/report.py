"""Rewrite the tables in the docs and the README, and draw the chart of errors, from the result files."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from . import results, tables
from .results import Result

_NO_RESULT = "No result has been recorded."
# The README's rows: a suite, a pattern for its jobs, their title, and the rival that is their floor.
_HEADLINE = (
    ("core", "qkv-norm", "Qwen3 8B: norm on each head", "copy"),
    ("steps", ".*(?<!-tables)", "{}", "copy"),
    ("projection", r"matmul/\d+", "`project_qkv`, {}", "matmul"),
    ("decode_step", r"\d+/(1|32)", "decode step, {}", "matmul"),
    ("decode_loop", ".*", "whole layer, {}", "neither"),
)


def _between_markers(text: str, name: str, content: str) -> str:
    pattern = rf"(<!-- {name} -->).*?(<!-- /{name} -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n\n{content}\n\n{found[2]}", text, flags=re.DOTALL)


def _headline(found: list[Result]) -> str:
    rows, captions = [], []
    for suite, jobs, title, floor in _HEADLINE:
        result = next((result for result in found if result["suite"] == suite), None)
        captions.append(tables.caption(result) if result else f"No result has been recorded for `{suite}`.")
        for row in tables.measured(result) if result else ():
            if re.fullmatch(jobs, row["job"]):
                rows.append(row | {"about": title.format(row["about"]), "floor": tables.figure(floor)(row)})
    columns = tables.BESIDE_JNP | {"floor µs": lambda row: row["floor"]}
    return f"{tables.listing('forward / backward', rows, columns)}\n\n{' '.join(dict.fromkeys(captions))}"


def _draw_errors(result: Result, path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for row in tables.measured(result):
        axes.loglog(row["positions_below"], row["max_error"], label=row["about"])
    axes.set(xlabel="position", ylabel="largest error in cos and sin", title=f"Llama 3 frequencies, {result['device']}")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, metadata={"Software": None})


def write(found: list[Result], root: Path) -> None:
    """Every device gets its tables. The README and the chart show the most recent GPU, or else the CPU."""
    found = sorted(found, key=lambda result: (result["platform"] != "cpu", result["date"]), reverse=True)
    page, readme = root / "docs" / "benchmarks.md", root / "README.md"
    text = page.read_text(encoding="utf-8")
    for suite in re.findall(r"<!-- (\w+) -->", text):
        matching = [result for result in found if result["suite"] == suite]
        text = _between_markers(text, suite, "\n\n".join(map(tables.render, matching)) or _NO_RESULT)
        if matching and suite == "accuracy":
            _draw_errors(matching[0], root / "docs" / "images" / "accuracy.png")
    page.write_text(text, encoding="utf-8")
    text = _between_markers(readme.read_text(encoding="utf-8"), "headline", _headline(found))
    readme.write_text(text, encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.RESULTS, metavar="DIR")
    folder = parser.parse_args(argv).results
    found = [result for path in sorted(folder.glob("*.json")) if not (result := results.load(path))["smoke"]]
    if not found:
        parser.error(f"{folder} holds no results, smoke runs aside: run `python -m benchmarks` first")
    write(found, Path(__file__).parents[1])


if __name__ == "__main__":
    main()
