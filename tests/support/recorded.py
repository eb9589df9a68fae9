"""The records that the scripts in tools/ made by running other libraries, and the digests that they hold."""

import json
from collections import defaultdict

import numpy as np
from paths import FIXTURES


def by_family(file, key="model_type"):
    """Each family's cases, with its name put back into their configs under `key`."""
    cases = defaultdict(list)
    for line in (FIXTURES / file).read_text().splitlines():
        case = json.loads(line)
        for family in case["families"]:
            cases[family].append(case | {"config": case["config"] | {key: family}})
    return dict(cases)


def digest(rows):
    """As in tools/transformers_probe.py: two fixed projections of each row, which any wrong channel disturbs."""
    channels = np.arange(rows.shape[-1])
    return rows @ (np.sin(np.outer(channels**2 + 1, [0.7, 1.9])) / np.sqrt(len(channels)))
