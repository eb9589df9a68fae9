"""Rewrite the tables in the docs and both READMEs, and draw the chart of errors, from the result files."""

import argparse
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from . import results, tables
from .results import Result

_NO_RESULT = "No result has been recorded."
# The README's rows, whole layers first: a suite, a pattern for its jobs, and their title.
_HEADLINE = (
    ("generate", ".*", "whole model, one token: {}"),
    ("decode_loop", ".*/scan", "whole layer, decoding: {}"),
    ("training", ".*/none", "attention layer, training: {}"),
    ("decode_step", "1024/1|4096/8", "decode step: {}"),
    ("projection", r"matmul/(?!2048)\d+", "projection: {}"),
    ("core", "qkv-norm", "split, QK-norm and rotation"),
)


def _between_markers(text: str, name: str, content: str) -> str:
    pattern = rf"(<!-- {name} -->).*?(<!-- /{name} -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n\n{content}\n\n{found[2]}", text, flags=re.DOTALL)


def _headline(found: list[Result]) -> str:
    """Each suite's rows come from its first result in `found`."""
    rows, missing = [], []
    for suite, jobs, title in _HEADLINE:
        if result := next((result for result in found if result["suite"] == suite), None):
            card = re.sub(r"^NVIDIA | \d+GB.*", "", result["device"])
            chosen = (row for row in tables.measured(result) if re.fullmatch(jobs, row["job"]))
            rows += [row | {"about": title.format(row["about"]), "card": card} for row in chosen]
        else:
            missing.append(f"`{suite}`")
    columns = {"ours µs": tables.figure("ours"), "speed-up": tables.over("jnp|jnp packed", "ours")}
    note = f"\n\nNo result has been recorded for {', '.join(missing)}." if missing else ""
    return tables.listing("job", rows, columns | {"card": lambda row: row["card"]}) + note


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


def _fill(page: Path, found: list[Result], render: Callable[[Result], str]) -> None:
    text = page.read_text(encoding="utf-8")
    for suite in re.findall(r"<!-- (\w+) -->", text):
        matching = [render(result) for result in found if result["suite"] == suite]
        text = _between_markers(text, suite, "\n\n".join(matching) or _NO_RESULT)
    page.write_text(text, encoding="utf-8")


def write(found: list[Result], root: Path) -> None:
    """Every device gets its tables. The README and the chart show the most recent GPU, or else the CPU.

    Of two cards that ran a suite on one day, they show the one that ran more suites.
    """
    runs = Counter((result["date"], result["device"]) for result in found)
    found = sorted(
        found,
        key=lambda each: (each["platform"] != "cpu", each["date"], runs[each["date"], each["device"]]),
        reverse=True,
    )
    _fill(root / "docs" / "benchmarks.md", found, tables.summary)
    _fill(root / "benchmarks" / "results" / "README.md", found, tables.render)
    if accuracy := next((result for result in found if result["suite"] == "accuracy"), None):
        _draw_errors(accuracy, root / "docs" / "images" / "accuracy.png")
    readme = root / "README.md"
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
