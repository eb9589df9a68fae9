"""Rewrites the lists in docs/families.md from the rows in `jax_rope/_config/families/`."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from jax_rope._config.families import ALIASES, axes, diffusers, transformers
from jax_rope._config.family import Family

PAGE = Path(__file__).parents[1] / "docs" / "families.md"


def _kind(family: Family) -> str:
    if family.arrange not in (None, axes.reversed_turn):
        return "Several position axes, vision towers included"
    return "Latent attention" if family.span == "back" else f"{family.pairing.capitalize()} pairing"


def _paragraph(title: str, names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in sorted(names)]
    return textwrap.fill(f"**{title} ({len(quoted)}):** {', '.join(quoted)}.", 120, break_on_hyphens=False)


def with_lists(text: str) -> str:
    kinds = defaultdict(list)
    for name, family in transformers.FAMILIES.items():
        kinds[_kind(family)].append(name)
    rope_alone = [name for name, family in diffusers.FAMILIES.items() if family.positions is None]
    lists = {
        "transformers": [*sorted(kinds.items()), ("Other names", ALIASES)],
        "diffusers": [("Rope alone", rope_alone)],
    }
    for marker, groups in lists.items():
        content = "\n\n".join(_paragraph(*group) for group in groups)
        text = re.sub(rf"(<!-- {marker} -->).*?(<!-- /{marker} -->)", rf"\1\n\n{content}\n\n\2", text, flags=re.DOTALL)
    return text


if __name__ == "__main__":
    PAGE.write_text(with_lists(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
