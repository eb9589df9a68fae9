"""Results as Markdown, for the terminal and the docs alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .results import Result, Row, problems
from .targets import BACKWARD, BOTH, FORWARD, Check, fastest

_MOST_NOTES = 10
_WORST_CASES = 10


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Every column but the last, which is prose, is padded."""
    cells = [header, *lines]
    widths = [max(len(line[column]) for line in cells) for column in range(len(header) - 1)] + [3]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def title(row: Row) -> str:
    return row.get("about", row["job"])


def _joined(values: Sequence[float | None], show: Callable[[float], str]) -> str:
    """One figure for each phase, such as "81.0 / 80.5"."""
    cells = ["-" if value is None else show(value) for value in values]
    return "-" if set(cells) == {"-"} else " / ".join(cells)


def by_phase(row: Row, rival: str, field: str = "us", show: Callable[[float], str] = number) -> str:
    return _joined([fastest(row["times"], phase, rival).get(field) for phase in row["times"]], show)


def ratio(row: Row, phase: str, above: str, below: str) -> float | None:
    top, bottom = (fastest(row["times"], phase, name).get("us") for name in (above, below))
    return top / bottom if top and bottom else None


def ratios(row: Row, above: str, below: str, form: str = "{:.2f}x") -> str:
    return _joined([ratio(row, phase, above, below) for phase in row["times"]], form.format)


def verdicts(checks: Sequence[Check]) -> str:
    """Each target once, with the phases that missed it."""
    misses: dict[str, list[str]] = defaultdict(list)
    for check in checks:
        together = " together" * (check["phase"] == "+".join(BOTH) and check["target"].startswith("≥"))
        misses[check["target"] + together] += [] if check["met"] else [f"{check['phase']} {check['measured']}"]
    met = [target for target, missed in misses.items() if not missed]
    parts = [f"**missed** {target} ({', '.join(missed)})" for target, missed in misses.items() if missed]
    return "; ".join(parts + ["met " + ", ".join(met)] * bool(met))


def _timed(result: Result) -> list[Row]:
    return [row for row in result["rows"] if "times" in row]


def _kernels(result: Result) -> str:
    on_device = result["platform"] != "cpu"
    header = ["job", "ours µs", "copy µs", "of copy", "jnp µs", "speed-up"]
    header += ["kernels", "jnp's"] * on_device + ["jnp's temp MB", "targets"]
    lines = []
    for row in _timed(result):
        line = [
            title(row),
            by_phase(row, "ours"),
            by_phase(row, "copy"),
            ratios(row, "copy", "ours", "{:.0%}"),
        ]
        line += [by_phase(row, "jnp"), ratios(row, "jnp", "ours")]
        line += [by_phase(row, name, "kernels", str) for name in ("ours", "jnp")] * on_device
        line += [
            by_phase(row, "jnp", "temp_bytes", lambda size: f"{size / 1e6:.0f}"),
            verdicts(row["checks"]),
        ]
        lines.append(line)
    return table(header, lines)


def _against_one_rival(result: Result) -> str:
    """For suites whose jobs each have their own yardstick."""
    lines = []
    for row in _timed(result):
        timed = {name.partition("/")[0] for name in row["times"][FORWARD]}
        for rival in sorted(timed - {"ours"}) or ["-"]:
            figures = [by_phase(row, "ours"), rival, by_phase(row, rival), ratios(row, "ours", rival, "{:.3f}x")]
            again = lines and lines[-1][0] == title(row)
            lines.append([title(row), *figures, "" if again else verdicts(row["checks"])])
    return table(["job", "ours µs", "rival", "its µs", "ours / rival", "targets"], lines)


def _projection(result: Result) -> str:
    lines = []
    for row in _timed(result):
        for phase, timings in row["times"].items():
            rivals = dict.fromkeys(name.partition("/")[0] for name in timings if name != "ours")
            shares = [f"{name} {share:.3f}x" for name in rivals if (share := ratio(row, phase, "ours", name))]
            ours = _joined([timings["ours"].get("us")], number)
            checks = [check for check in row["checks"] if check["phase"] == phase]
            lines.append([title(row), phase, ours, ", ".join(shares), verdicts(checks)])
    return table(["job", "pass", "ours µs", "ours over each rival", "targets"], lines)


def kernel_list(result: Result) -> str:
    """Each kernel that the library's programs ran, with its own time."""
    lines = [
        [row["job"], phase, number(us), name]
        for row in _timed(result)
        for phase in row["times"]
        for name, us in fastest(row["times"], phase, "ours").get("kernel_us", {}).items()
    ]
    return table(["job", "pass", "µs", "kernel"], lines)


def _peers(result: Result) -> str:
    header = ["job", "ours µs", "torch.compile µs", "speed-up", "Liger µs", "speed-up", "targets"]
    lines = [
        [title(row), by_phase(row, "ours")]
        + [cell for peer in ("torch", "liger") for cell in (by_phase(row, peer), ratios(row, peer, "ours"))]
        + [verdicts(row["checks"])]
        for row in _timed(result)
    ]
    return table(header, lines)


def _layers(result: Result) -> str:
    names = ("neither", "jnp", "ours")
    header = ["layer", *(f"{name} µs" for name in names), "jnp / neither", "ours / neither", "targets"]
    outside = [
        [title(row), *(by_phase(row, name) for name in names)]
        + [ratios(row, name, "neither") for name in names[1:]]
        + [verdicts(row["checks"])]
        for row in _timed(result)
    ]
    steps = [[title(row), *(by_phase(row, name, "step_us") for name in names)] for row in _timed(result)]
    kernels = []
    for row in _timed(result):
        for phase in row["times"]:
            for name in names:
                times = list(fastest(row["times"], phase, name).get("kernel_us", {}).items())
                listed = [f"`{_short(kernel)}` {us:.0f}" for kernel, us in times[:3]]
                listed += [f"{len(times) - 3} more {sum(us for _, us in times[3:]):.0f}"] * (len(times) > 3)
                kernels += [[row["job"], phase, name, ", ".join(listed)]] * bool(listed)
    return "\n\n".join(
        [
            table(header, outside),
            table(["whole step, a layer", *header[1:4]], steps),
            table(["layer", "step", "with", "kernels outside matmuls and attention, µs a layer"], kernels),
        ]
    )


def _short(kernel: str) -> str:
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name.partition("<")[0].partition("(")[0][:32]


def _overhead(result: Result) -> str:
    lines = []
    for row in _timed(result):
        for phase in row["times"]:
            milliseconds = [f"{fastest(row['times'], phase, name)['us'] / 1e3:,.3f}" for name in ("ours", "jnp")]
            checks = [check for check in row["checks"] if check["phase"] == phase]
            lines.append([title(row), phase, *milliseconds, verdicts(checks)])
    return table(["job", "step", "ours ms", "jnp ms", "targets"], lines)


def _accuracy(result: Result) -> str:
    octaves = (12, 17, 20, 24, 31)
    lines = [
        [
            title(row),
            *(f"{max(row['max_error'][:octave]):.1e}" for octave in octaves),
            verdicts(row["checks"]),
        ]
        for row in result["rows"]
        if "max_error" in row
    ]
    return table(["largest error below", *(f"2^{octave}" for octave in octaves), "targets"], lines)


def _sweep(result: Result) -> str:
    by_model: dict[str, list[Row]] = defaultdict(list)
    for row in _timed(result):
        by_model[row["model"]].append(row)
    summary = []
    for model, rows in by_model.items():
        checks = [check for row in rows for check in row["checks"]]
        line = [model, str(len(rows))]
        for phase in (FORWARD, BACKWARD):
            speedups = [value for row in rows if (value := ratio(row, phase, "jnp", "ours"))]
            line.append(f"{min(speedups):.2f}x to {max(speedups):.2f}x" if speedups else "-")
        growth = [check["growth"] for check in checks if "growth" in check]
        temp = [fastest(row["times"], phase, "ours").get("temp_bytes", 0) for row in rows for phase in BOTH]
        missed = sum(not check["met"] for check in checks)
        line += [f"{max(growth):.2f}x" if growth else "-", f"{max(temp):,}"]
        summary.append([*line, f"**missed** {missed} of {len(checks)}" if missed else f"met all {len(checks)}"])
    cases = [
        (value, row["job"], phase, row)
        for row in _timed(result)
        for phase in row["times"]
        if (value := ratio(row, phase, "jnp", "ours"))
    ]
    worst = []
    for value, job, phase, row in sorted(cases, key=lambda case: case[:3])[:_WORST_CASES]:
        times = [number(fastest(row["times"], phase, name)["us"]) for name in ("ours", "jnp")]
        check = next(check for check in row["checks"] if check["phase"] == phase)
        worst.append([job, phase, *times, f"{value:.2f}x", "met" if check["met"] else "**missed**"])
    header = ["model", "cases", "forward speed-up", "backward speed-up", "growth", "temp bytes", "targets"]
    return "\n\n".join(
        [
            table(header, summary),
            table(["worst cases", "pass", "ours µs", "jnp µs", "speed-up", "target"], worst),
        ]
    )


_RENDERERS = {
    "core": _kernels,
    "compat": _kernels,
    "cpu": _kernels,
    "steps": _kernels,
    "caches": _against_one_rival,
    "decoding": _against_one_rival,
    "peers": _peers,
    "layers": _layers,
    "projection": _projection,
    "overhead": _overhead,
    "accuracy": _accuracy,
    "sweep": _sweep,
}


def caption(result: Result) -> str:
    shown = ("jax", "torch", "liger-kernel") if result["suite"] == "peers" else ("jax",)
    versions = [f"{name} {result['versions'][name]}" for name in shown if name in result["versions"]]
    warnings = ["**smoke run: these times mean nothing**"] * result["smoke"]
    warnings += ["**the run was cut short**"] * (not result["complete"])
    return ", ".join([result["device"], *versions, result["date"], *warnings]) + "."


def render(result: Result) -> str:
    """A result's tables, then whatever failed or was skipped."""
    notes = [f"- {row['job']} failed: {problem}" for row in result["rows"] for problem in problems(row)]
    notes += [f"- {row['job']} skipped: {row['skipped']}" for row in result["rows"] if "skipped" in row]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"- and {len(notes) - _MOST_NOTES} more, in the result file"]
    measured = any("checks" in row for row in result["rows"])
    parts = [caption(result), _RENDERERS[result["suite"]](result) if measured else "", "\n".join(notes)]
    return "\n\n".join(filter(None, parts))
