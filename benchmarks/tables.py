"""Results as Markdown, for the terminal and the docs alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from .results import FORWARD, Result, Row, fastest, problems, ratio

Columns = Mapping[str, Callable[[Row], str]]

_FEW_TOKENS = 1024


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(3, *(len(line[column]) for line in cells)) for column in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    text = "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
    return text if len(cells) > 2 else ""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _by_phase(value: Callable[[Row, str], float | None], show: Callable[[float], str]) -> Callable[[Row], str]:
    """A column with one figure for each phase, such as "81.0 / 80.5"."""

    def cell(row: Row) -> str:
        values = [value(row, phase) for phase in row["times"]]
        return " / ".join(show(each) if each else "-" for each in values) if any(values) else "-"

    return cell


def figure(rival: str, field: str = "us", show: Callable[[float], str] = number) -> Callable[[Row], str]:
    return _by_phase(lambda row, phase: fastest(row, phase, rival).get(field), show)


def over(above: str, below: str, form: str = "{:.2f}x") -> Callable[[Row], str]:
    return _by_phase(lambda row, phase: ratio(row, phase, above, below), form.format)


def _launches(name: str) -> Callable[[Row], str]:
    return figure(name, "kernels", "{:.3g}".format)


def _costs(floor: str, *names: str) -> Columns:
    """Our time, and each contender's over that of a yardstick."""
    return {"ours µs": figure("ours")} | {f"{name} / {floor}": over(name, floor, "{:.3f}x") for name in names}


def _ours_over(*names: str) -> Columns:
    return {"ours µs": figure("ours")} | {f"ours / {name}": over("ours", name, "{:.3f}x") for name in names}


def listing(heading: str, rows: Sequence[Row], columns: Columns, prefix: str = "") -> str:
    """A line for each row whose job starts with `prefix`, without the columns that would be empty."""
    rows = [row for row in rows if row["job"].startswith(prefix)]
    shown = {name: cell for name, cell in columns.items() if any(cell(row) != "-" for row in rows)}
    return table([heading, *shown], ([row["about"], *(cell(row) for cell in shown.values())] for row in rows))


def _range(rows: Iterable[Row], above: str, below: str, form: str = "{:.2f}x") -> str:
    values = [value for row in rows for phase in row["times"] if (value := ratio(row, phase, above, below))]
    return f"{form.format(min(values))} to {form.format(max(values))}" if values else "-"


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> Iterable[tuple[str, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.items()


BESIDE_JNP = {"ours µs": figure("ours"), "jnp µs": figure("jnp"), "speed-up": over("jnp", "ours")}
_OUR_LAUNCHES = {"launches": _launches("ours")}
_LAUNCHES = _OUR_LAUNCHES | {"jnp's": _launches("jnp")}
# The other ways to a decode step: `benchmarks/decoder.py` spells them out.
_DECODE_RIVALS = ("jnp", "then cache", "then store", "fused", "unfused")
_PACKED_RIVALS = ("jnp packed", "packed, then cache")


def _kernels(rows: list[Row]) -> list[str]:
    floors = {"of a copy's rate": over("copy", "ours", "{:.0%}"), **_LAUNCHES, "over even": over("ours", "even")}
    return [listing("job", rows, BESIDE_JNP | floors)]


def _caches(rows: list[Row]) -> list[str]:
    """Each dtype's range over the layouts, whose names are the middle of a job's."""

    def by_dtype(step: str, heading: str, above: str, below: str, form: str) -> str:
        rival, lines = below if above == "ours" else above, []
        measured = [row for row in rows if ratio(row, FORWARD, "ours", rival)]
        for dtype, group in _grouped(measured, lambda row: row["about"].rpartition(", ")[2]):
            slowest = max(group, key=lambda row: ratio(row, FORWARD, "ours", rival))
            layout = f"`{slowest['job'].split('/')[1]}`, {figure('ours')(slowest)} µs"
            lines.append([dtype, str(len(group)), _range(group, above, below, form), layout])
        return table([step, "layouts", heading, "the slowest"], lines)

    return [
        by_dtype("decode", "over the default layout's time", "ours", "default", "{:.2f}x"),
        listing("job", rows, BESIDE_JNP | _LAUNCHES, "decode/latent"),
        by_dtype("prefill", "of a copy's rate", "copy", "ours", "{:.0%}"),
    ]


def _peers(rows: list[Row]) -> list[str]:
    columns = {"torch.compile µs": figure("torch"), "speed-up": over("torch", "ours")}
    columns |= {"Liger µs": figure("liger"), "over Liger": over("liger", "ours")}
    return [listing("job", rows, {"ours µs": figure("ours"), **columns})]


def _layers(rows: list[Row]) -> list[str]:
    columns = {f"{name} µs": figure(name) for name in ("ours", "jnp", "neither")}
    columns |= {"ours / neither": over("ours", "neither"), "whole layer µs": figure("ours", "step_us")}
    return [listing("outside matmuls and attention", rows, columns)]


def _variants(rows: list[Row]) -> list[str]:
    return [listing("variant", rows, _ours_over("plain", "unfused") | _OUR_LAUNCHES)]


def _busy(rows: list[Row]) -> list[str]:
    return [listing("multiprocessors held", rows, _ours_over("unfused") | {"unfused µs": figure("unfused")})]


def _training(rows: list[Row]) -> list[str]:
    memory = {f"{name} MiB": figure(name, "temp_bytes", lambda n: number(n / 2**20)) for name in ("ours", "einsum")}
    return [listing("a layer", rows, _ours_over("einsum", "unfused", "jnp") | memory)]


def _decode_steps(rows: list[Row]) -> list[str]:
    def beside(heading: str, ours: str, rivals: Sequence[str]) -> str:
        columns = {name: figure(name) for name in (ours, "matmul", *rivals)}
        columns |= {"ours / matmul": over(ours, "matmul"), "ours / next best": over(ours, "|".join(rivals))}
        return listing(heading, rows, columns | {"launches": _launches(ours)})

    return [beside("µs, three weights", "ours", _DECODE_RIVALS), beside("µs, packed", "ours packed", _PACKED_RIVALS)]


def _decode_loop(rows: list[Row]) -> list[str]:
    times = {name: figure(name) for name in ("ours", "neither", "jnp", *_PACKED_RIVALS)}
    columns = {"jnp / ours": over("jnp", "ours"), "jnp packed / ours": over("jnp packed", "ours")}
    return [listing("µs a layer", rows, times | columns)]


def _generate(rows: list[Row]) -> list[str]:
    rates = {name: figure(name, show=lambda us: number(1e6 / us)) for name in ("ours", "jnp", "jnp packed")}
    columns = {"over jnp": over("jnp", "ours"), "over jnp packed": over("jnp packed", "ours")}
    return [listing("tokens a second", rows, rates | columns)]


def _fallback(rows: list[Row]) -> list[str]:
    columns = {"xla µs": figure("ours"), "jnp µs": figure("jnp"), "xla / jnp": over("ours", "jnp")}
    return [listing("job", rows, columns | _LAUNCHES)]


def _overhead(rows: list[Row]) -> list[str]:
    columns = {f"{name} ms": figure(name, show=lambda us: number(us / 1e3)) for name in ("ours", "jnp")}
    return [listing("job", rows, columns | {"speed-up": over("jnp", "ours")})]


def _accuracy(rows: list[Row]) -> list[str]:
    columns = {f"2^{n}": lambda row, n=n: f"{max(row['max_error'][:n]):.1e}" for n in (12, 17, 20, 24, 31)}
    return [listing("largest error below", rows, columns)]


def _sweep(rows: list[Row]) -> list[str]:
    """A job's name is its model, dtype, layout and number of tokens."""
    lines = []
    for model, group in _grouped(rows, lambda row: row["job"].partition("/")[0]):
        few = [row for row in group if int(row["job"].rpartition("/")[2]) <= _FEW_TOKENS]
        many = [row for row in group if row not in few]
        worst = min(group, key=lambda row: ratio(row, FORWARD, "jnp", "ours") or float("inf"))
        case = f"{', '.join(worst['job'].split('/')[1:])}: {figure('ours')(worst)} µs, jnp {figure('jnp')(worst)}"
        lines.append([model, _range(few, "jnp", "ours"), _range(many, "jnp", "ours"), case])
    return [table(["speed-up", f"up to {_FEW_TOKENS:,} tokens", "more tokens", "the worst forward case"], lines)]


_RENDERERS = {
    **dict.fromkeys(("core", "compat", "cpu", "steps"), _kernels),
    "caches": _caches,
    **dict.fromkeys(("decode_step", "decode_sweep"), _decode_steps),
    "decode_loop": _decode_loop,
    "generate": _generate,
    "fallback": _fallback,
    "peers": _peers,
    "layers": _layers,
    "projection": lambda rows: [listing("beside the bare matmul", rows, _costs("matmul", "ours", "unfused", "jnp"))],
    "variants": _variants,
    "busy": _busy,
    "training": _training,
    "overhead": _overhead,
    "accuracy": _accuracy,
    "sweep": _sweep,
}

_OVER_JNP = {"ours µs": figure("ours"), "speed-up": over("jnp", "ours")}
_OVER_BOTH = _OVER_JNP | {"over jnp packed": over("jnp packed", "ours")}
# The few columns that the manual shows of its longer tables.
_SUMMARIES: Mapping[str, Columns] = {
    "decode_loop": _OVER_BOTH | {"ours / neither": over("ours", "neither")},
    "decode_step": _OVER_BOTH | {"ours / matmul": over("ours", "matmul")},
    "training": _OVER_JNP | {"ours / einsum": over("ours", "einsum", "{:.3f}x")},
    "steps": _OVER_JNP | {"of a copy's rate": over("copy", "ours", "{:.0%}")},
    "fallback": {"xla / jnp": over("ours", "jnp")},
}


def measured(result: Result) -> list[Row]:
    return [row for row in result["rows"] if "times" in row or "max_error" in row]


def caption(result: Result) -> str:
    shown = ("jax", "torch", "liger-kernel") if result["suite"] == "peers" else ("jax",)
    versions = [f"{name} {result['versions'][name]}" for name in shown if name in result["versions"]]
    warnings = ["**smoke run: these times mean nothing**"] * result["smoke"]
    warnings += ["**the run was cut short**"] * (not result["complete"])
    return ", ".join([result["device"], *versions, result["date"], *warnings]) + "."


def _with_notes(result: Result, tables: Iterable[str]) -> str:
    """A result's tables, then whatever failed or was skipped."""
    notes = [f"- {row['job']} failed: {problem}" for row in result["rows"] for problem in problems(row)]
    notes += [f"- {row['job']} skipped: {row['skipped']}" for row in result["rows"] if "skipped" in row]
    return "\n\n".join(filter(None, [caption(result), *tables, "\n".join(notes)]))


def render(result: Result) -> str:
    return _with_notes(result, _RENDERERS[result["suite"]](measured(result)))


def summary(result: Result) -> str:
    columns = _SUMMARIES.get(result["suite"])
    return _with_notes(result, [listing("job", measured(result), columns)]) if columns else render(result)
