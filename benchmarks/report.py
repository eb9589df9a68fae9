"""Draw the charts, and rewrite the tables in the docs and the README, from the result files."""

import argparse
import re
from pathlib import Path

from . import charts, results, tables
from .results import Result

_CHARTS = {
    "core": ("headline.png", charts.headline),
    "sweep": ("sweep.png", charts.sweep),
    "accuracy": ("accuracy.png", charts.accuracy),
}
_DECODE_JOBS = ("decode", "decode-cache")
_NO_RESULT = "No result has been recorded."


def _between_markers(text: str, name: str, content: str) -> str:
    pattern = rf"(<!-- {name} -->).*?(<!-- /{name} -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n\n{content}\n\n{found[2]}", text, flags=re.DOTALL)


def _headline(core: Result) -> str:
    rows = charts.headline_rows(core) + [r for r in core["rows"] if r["job"] in _DECODE_JOBS and "times" in r]
    lines = [
        [
            tables.title(row),
            *(tables.by_phase(row, name) for name in ("ours", "jnp")),
            tables.ratios(row, "jnp", "ours"),
            "-" if row["job"] in _DECODE_JOBS else tables.ratios(row, "copy", "ours", "{:.0%}"),
        ]
        for row in rows
    ]
    header = ["forward / backward", "jax_rope µs", "fastest jnp µs", "speed-up", "of a copy's rate"]
    return f"{tables.table(header, lines)}\n\n{tables.caption(core)}"


def write(found: list[Result], root: Path) -> None:
    """Every device gets its tables. A chart shows the most recent GPU, or the CPU where there is none."""
    found = sorted(found, key=lambda result: (result["platform"] != "cpu", result["date"]), reverse=True)
    page = root / "docs" / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    for suite in re.findall(r"<!-- (\w+) -->", text):
        matching = [result for result in found if result["suite"] == suite]
        parts = [tables.render(result) for result in matching] or [_NO_RESULT]
        if matching and suite in _CHARTS:
            name, draw = _CHARTS[suite]
            draw(matching[0], root / "docs" / "images" / name)
            parts.insert(0, f"![Chart of the {suite} results](images/{name})")
        text = _between_markers(text, suite, "\n\n".join(parts))
    page.write_text(text, encoding="utf-8")

    readme = root / "README.md"
    core = next((result for result in found if result["suite"] == "core"), None)
    if core and readme.exists():
        text = _between_markers(readme.read_text(encoding="utf-8"), "headline", _headline(core))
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
