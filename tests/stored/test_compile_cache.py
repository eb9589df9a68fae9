"""A program holds no address, counter or hash of the process that made it, so a second one reuses it."""

from workers import run_worker

JOBS = [
    "qkv_grouped:single",
    "apex_thd:single",
    "qkv_grouped:auto",
    "grid_positions:auto",
    "norm:explicit",
    "inv_freq:manual",
    "tables:manual_and_auto",
]


def outcomes_and_digests(directory, jobs, hash_seed):
    output = run_worker("worker_compile_cache.py", directory, *jobs, PYTHONHASHSEED=hash_seed)
    rows = sorted(line.split() for line in output.splitlines() if line.startswith("result "))
    return [row[2] for row in rows], [row[3] for row in rows]


def test_a_second_process_compiles_nothing_and_gets_the_same_bits(tmp_path):
    outcomes, digests = outcomes_and_digests(tmp_path, JOBS, hash_seed="1")
    assert outcomes == ["cache_misses"] * len(JOBS)
    entries = set(tmp_path.glob("*-cache"))
    assert len(entries) >= len(JOBS)

    assert outcomes_and_digests(tmp_path, JOBS[::-1], hash_seed="2") == (["cache_hits"] * len(JOBS), digests)
    assert set(tmp_path.glob("*-cache")) == entries
