"""Result files: one for each suite and kind of device, with one row a line.

A row's times are `times[phase][contender]`. Contenders named `jnp/split` and `jnp/flip` are both the rival `jnp`,
which is as fast as the faster of them in each phase.
"""

import json
import re
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Result = dict[str, Any]  # suite, device, platform, date, versions, smoke, complete and rows

RESULTS = Path(__file__).parent / "results"
FORWARD, BACKWARD, INFERENCE, TRAINING = "forward", "backward", "inference", "training"


def path_of(result: Result, folder: Path) -> Path:
    device = re.sub(r"[^a-z0-9]+", "-", result["device"].lower()).strip("-")
    return folder / f"{result['suite']}.{device}{'.smoke' * result['smoke']}.json"


def save(result: Result, folder: Path) -> None:
    """Replace the file in one step, so that a run that is killed leaves a whole one."""
    heading = json.dumps({key: value for key, value in result.items() if key != "rows"}, indent=1)
    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in result["rows"])
    path = path_of(result, folder)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{heading[:-2]},\n "rows": [\n{rows}\n]}}\n', encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> Result:
    return json.loads(path.read_text(encoding="utf-8"))


def fastest(row: Row, phase: str, rival: str) -> dict[str, Any]:
    """The rival's best timing in a phase, or nothing if it has none. `"a|b"` is the faster of two rivals."""
    rivals = rival.split("|")
    timings = [timing for name, timing in row["times"].get(phase, {}).items() if name.partition("/")[0] in rivals]
    return min((timing for timing in timings if "us" in timing), key=lambda timing: timing["us"], default={})


def ratio(row: Row, phase: str, above: str, below: str) -> float | None:
    top, bottom = (fastest(row, phase, name).get("us") for name in (above, below))
    return top / bottom if top and bottom else None


def problems(row: Row) -> list[str]:
    """What failed in a row: all of it, or single contenders."""
    found = [row["error"]] if "error" in row else []
    for phase, timings in row.get("times", {}).items():
        found += [f"{name}, {phase}: {timing['error']}" for name, timing in timings.items() if "error" in timing]
    return found
