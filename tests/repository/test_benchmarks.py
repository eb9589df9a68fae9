"""The benchmarks compare like with like, give kernels to the right calls, and report what they found.

Nothing here depends on how long anything takes.
"""

import contextlib
import ctypes
import functools
import json
import runpy
import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import oracle
import pytest
from helpers import kernel_calls
from paths import ROOT

sys.path.append(str(ROOT))  # last, so that an installed jax_rope is still the one tested

from benchmarks import __main__ as command
from benchmarks import clocks, holder, inputs, results, tables, timing
from benchmarks.attention import LAYERS
from benchmarks.clocks import AttributionError, Kernel
from benchmarks.decoder import Decoder
from benchmarks.jobs import ours
from benchmarks.runner import Options, measure
from benchmarks.shapes import FULL, MODELS, TINY
from benchmarks.suites import (
    busy,
    caches,
    compat,
    core,
    decode_loop,
    decode_step,
    decode_sweep,
    fallback,
    generate,
    layers,
    projection,
    steps,
    sweep,
    training,
    variants,
)

# The baselines are written as people write them.
pytestmark = pytest.mark.standard_promotion

REPORT_PAGES = "docs/benchmarks.md", "benchmarks/results/README.md"
SIZE = replace(TINY, dtype="float32")
CORE = {job.name: job for job in core.jobs(SIZE)}
STEPS = {job.name: job for job in steps.jobs(SIZE)}
CACHES = {job.name: job for job in caches.jobs(SIZE)}
JOBS = CORE | STEPS | {job.name: job for job in (*compat.jobs(SIZE), *sweep.jobs(SIZE))}
JOBS["decode/latent"] = CACHES["decode/latent"]
# The spellings are those of the core jobs, so these need only show that they get the right tables and rows.
JOBS |= {
    f"fallback/{job.name}": replace(job, differentiated=())
    for job in fallback.jobs(SIZE)
    if job.name in ("interleaved", "cache-prefill")
}


def outputs(program):
    # Hundreds of tiny programs: optimising their machine code would take most of this file's time.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return program.bind(program.lower().compile(options), {})()


def keeping(job, *names):
    return replace(job, contenders={name: job.contenders[name] for name in names})


def assert_same_results(actual, expected, label, tolerance=2e-5):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected], label
    for x, y in zip(actual, expected, strict=True):
        largest = np.abs(y).max()
        assert largest > 0, label
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * largest, err_msg=label)


@pytest.mark.parametrize("name", JOBS)
def test_every_spelling_equals_the_library(name):
    programs = JOBS[name].programs()
    expected = {phase: outputs(program) for (phase, key), program in programs.items() if key == "ours"}
    rivals = [(phase, key) for phase, key in programs if key.startswith("jnp/")]
    assert len(rivals) >= 2 * len(expected)
    for phase, key in rivals:
        assert_same_results(outputs(programs[phase, key]), expected[phase], f"{key}, {phase}")


WHOLE_LAYERS = {job.name: job for suite in (layers, projection) for job in suite.jobs(SIZE)}


@pytest.mark.parametrize("name", ["packed-norm", "separate-norm"])
def test_every_training_step_equals_the_librarys_but_those_without_rope(name):
    with jax.default_matmul_precision("highest"):
        programs = WHOLE_LAYERS[name].programs()
        found = {key: outputs(program) for (phase, key), program in programs.items() if phase == "training"}
    expected = found.pop("ours")
    assert len(expected) > len(WHOLE_LAYERS[name].differentiated)  # the results, as well as the gradients
    assert {"jnp/split", "jnp/rotate_half"} <= set(found)
    for key, actual in found.items():
        if key == "neither":
            assert not np.allclose(actual[0], expected[0], atol=1e-2)
        else:
            assert_same_results(actual, expected, key, 1e-4)


def test_the_bare_matmul_is_as_large_as_the_projection_and_a_loop_of_calls_equals_one():
    alone, repeated = (WHOLE_LAYERS[name].programs() for name in ("matmul/64", "matmul/64/repeated"))
    with jax.default_matmul_precision("highest"):
        found = {name: outputs(program) for (_, name), program in alone.items()}
    [product], expected = found.pop("matmul"), found.pop("ours")
    assert product.size == sum(x.size for x in expected)
    for name, actual in found.items():
        assert_same_results(actual, expected, name, 1e-4)
    for key, program in repeated.items():
        assert_same_results(outputs(program), outputs(alone[key]), key)


def test_the_sweep_gives_every_model_every_dtype_and_layout():
    cases = [job.case for job in sweep.jobs(FULL)]
    for model in MODELS.values():
        own = [case for case in cases if case.model == model]
        assert [len({getattr(case, field) for case in own}) for field in ("seq", "dtype", "layout")] == [5, 3, 2]


def on_one_set_of_weights(job):
    """Each contender's results, where every packed weight holds the three beside it."""
    arrays = {key: array.make() for key, array in job.inputs.items()}
    for key in arrays:
        if key.endswith("qkv"):
            arrays[key] = np.concatenate([arrays[key.removesuffix("qkv") + x] for x in "qkv"], -1)
    with jax.default_matmul_precision("highest"):
        return {name: jax.jit(function)(arrays) for name, function in job.contenders.items()}


@pytest.mark.parametrize("suite", [decode_step, decode_sweep])
def test_every_way_to_a_decode_step_gives_the_same(suite):
    [job] = suite.jobs(SIZE)
    found = on_one_set_of_weights(job)
    expected, product = found.pop("ours"), found.pop("matmul")[0]
    assert product.shape[-1] == job.inputs["0/qkv"].shape[-1]
    assert set(found) >= {"jnp/merged", "jnp packed", "then cache", "then store", "unfused"}
    for name, actual in found.items():
        assert_same_results(actual, expected, name, 1e-4)


def test_a_decode_steps_weights_are_distinct_and_more_than_any_l2_cache_holds():
    for job in (*decode_step.jobs(FULL), *decode_sweep.jobs(FULL)):
        for names in (("q", "k", "v"), ("qkv",)):
            weights = {array for key, array in job.inputs.items() if key.partition("/")[2] in names}
            assert len(weights) == job.repeats * len(names) and inputs.nbytes(*weights) > 120e6


@pytest.mark.parametrize("scan", [False, True])
def test_a_decode_loop_equals_the_librarys_unless_it_has_no_rope(scan):
    job = decode_loop.Loop(Decoder.of(64, 2, 1, 4, "float32"), scan, layers=2, tokens=3).job()
    found = on_one_set_of_weights(keeping(job, "ours", "neither", "jnp/apart"))
    assert not np.allclose(found["neither"][0], found["ours"][0], atol=1e-2)
    assert_same_results(found["jnp/apart"], found["ours"], job.name, 1e-4)


def test_the_examples_loop_gives_the_same_logits_in_jax_numpy():
    found = {}
    for name, (example, model, weights) in generate.contenders(generate.TINY, "float32").items():
        first, cache = example.prefill(model, weights, np.int32([[3, 1]]), 4)
        found[name] = first, *example.decode(model, weights, cache, np.int32([[4, 1]]), 2)
    expected = found.pop("ours")
    assert len(found) == 2
    for name, actual in found.items():
        assert_same_results(actual, expected, name, 1e-4)


def test_every_kind_of_remat_and_rival_gives_the_same_gradients():
    jobs = {job.name: job.programs() for job in training.jobs(SIZE)}
    with jax.default_matmul_precision("highest"):
        expected = outputs(jobs["64/dots"]["training", "ours"])
        assert len(expected) == 9  # the loss, and the gradients of x, four matrices and three norms
        for name, key in (("64/full", "einsum"), ("64/none", "jnp/rotate_half+apart")):
            assert_same_results(outputs(jobs[name]["training", key]), expected, key, 1e-3)


def test_every_variant_is_another_program_than_the_plain_call():
    plain, *others = (job.programs() for job in variants.jobs(TINY))
    texts = {programs["inference", "ours"].lower().as_text() for programs in (plain, *others)}
    assert len(texts) == 1 + len(variants.VARIANTS)
    assert {programs["inference", "plain"] for programs in others} == {plain["inference", "ours"]}


class FakeDriver:
    """Stands in for libcuda. The kernel's blocks land on `places`, and `status` is what a query of its stream gives."""

    def __init__(self, places, status):
        self.flags, self.places, self.cuStreamQuery = (ctypes.c_uint32 * 2048)(), places, lambda _: status

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuMemHostAlloc(self, pointer, size, flags):
        pointer._obj.value = ctypes.addressof(self.flags)

    def cuLaunchKernel(self, kernel, blocks, *rest):
        assert not any(self.flags[: 1 + blocks])
        self.flags[1 : 1 + blocks] = self.places


@pytest.mark.parametrize(
    ("places", "status", "problem"),
    [((1, 3), 600, None), ((1, 3), 0, "let go before the timing ended"), ((3, 3), 600, "only 1 of 2")],
)
def test_a_busy_row_counts_only_if_the_multiprocessors_were_held_throughout(places, status, problem):
    driver = FakeDriver(places, status)
    job = keeping(next(busy.jobs(SIZE)), "ours")
    job = replace(job, rounds=2, around=functools.partial(holder.Holder(driver, 0).holding, 2))
    [row] = measure([job], Options())
    assert [problem in each for each in results.problems(row)] == ([True] if problem else [])
    assert driver.flags[0] == 1  # The kernel was told to stop.


@pytest.mark.gpu
def test_kernels_run_while_multiprocessors_are_held():
    double, x = jax.jit(lambda x: 2 * x), jax.numpy.ones(1024)
    double(x).block_until_ready()
    with holder.multiprocessors_held(2):
        y = double(x).block_until_ready()
    np.testing.assert_array_equal(y, 2)


@pytest.mark.parametrize("layout", ["shbd", "bl2shd", "ps(h2)d", "hpsd"])
def test_a_cache_layout_and_its_rival_write_the_same_rows(layout):
    def written(name):
        program = CACHES[f"decode/{layout}/float32"].programs()["forward", name]
        q, *after = outputs(program)
        before = [dict(program.inputs)[key].make() for key in program.donated]
        before, after = (
            np.concatenate([oracle.from_cache_layout(x, program.function.layout)[-1] for x in arrays])
            for arrays in (before, after)
        )
        return q, np.where(after != before, after, 0)

    assert_same_results(written("ours"), written("default"), layout)


@pytest.mark.parametrize("kind", ["float32", "float8_e4m3fn", "quantized-int8"])
def test_a_prefills_copy_moves_the_bytes_that_it_moves(kind):
    job = CACHES[f"prefill/p2hsd/{kind}"]
    written = sum(x.nbytes for x in outputs(job.programs()["forward", "ours"]))
    assert job.moved_bytes["forward"] == inputs.nbytes(job.inputs["qkv"]) + written


@pytest.mark.parametrize("name", STEPS)
def test_a_steps_copy_moves_the_bytes_that_it_moves(name):
    job, step = STEPS[name], steps.STEPS[name]
    shapes = {key: jax.ShapeDtypeStruct(array.shape, array.dtype) for key, array in job.inputs.items()}
    results = jax.eval_shape(job.contenders["ours"], shapes)
    read = inputs.nbytes(*(job.inputs[key] for key in (*step.inputs, *["wide_cos", "wide_sin"] * step.tables)))
    forward = read + inputs.nbytes(*results)
    assert job.moved_bytes == {"forward": forward, "backward": forward + inputs.nbytes(*results[: 2 + step.v_norm])}


@pytest.mark.parametrize("name", CORE)
def test_every_pytorch_spelling_equals_the_library(name):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_worker

    job = CORE[name]
    arrays = {key: array.make() for key, array in job.inputs.items()}
    expected = ours(job.case, arrays)
    for spelling in torch_worker.SPELLINGS[job.case.model.pairing]:
        tensors = {key: torch.tensor(np.array(array)) for key, array in arrays.items()}
        tensors |= {key: tensor[:, :, None] for key, tensor in tensors.items() if key[-3:] in ("cos", "sin")}
        actual = torch_worker.spell(job.case, spelling, job.case.inplace)(tensors)
        assert_same_results([tensor.numpy() for tensor in actual], expected, spelling.__name__)


@pytest.mark.parametrize("name", ["half", "norm", "qkv-norm"])
def test_a_backward_program_holds_no_forward_pass(name):
    assert len(kernel_calls(CORE[name].programs()["backward", "ours"].lower().compile())) == 1


@pytest.mark.parametrize("name", ["half", "mla", "qkv"])
def test_the_copy_moves_the_bytes_that_the_job_moves(name):
    job = CORE[name]
    programs = job.programs()
    read = inputs.nbytes(*(job.inputs[key] for key in job.differentiated))
    written = sum(x.nbytes for x in outputs(programs["forward", "ours"]))
    copies = [program for (_, key), program in programs.items() if key.startswith("copy/")]
    assert {2 * outputs(program)[0].nbytes for program in copies} == {read + written}


@pytest.mark.parametrize("shape", [(64, 1024), (3, 2**11, 2**11)])
def test_noise_has_the_stated_spread_and_differs_by_seed(shape):
    a, b = (np.ravel(inputs.Noise(shape, "float32", seed, std=0.5).make()) for seed in (0, 1))
    assert abs(a.mean()) < 0.01
    assert a.std() == pytest.approx(0.5, abs=0.01)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.02


def test_a_failure_loses_neither_other_jobs_nor_other_contenders():
    def broken(arrays):
        raise ValueError("planted")

    good = replace(CORE["decode"], rounds=1, moved_bytes={})
    good = replace(good, contenders={"ours": good.contenders["ours"], "jnp/broken": broken})
    bad = replace(CORE["half"], contenders={"ours": broken})
    rows = {row["job"]: row for row in measure([bad, good], Options())}
    assert results.problems(rows["half"]) == ["ValueError: planted"]
    assert results.problems(rows["decode"]) == ["jnp/broken, forward: ValueError: planted"]
    assert rows["decode"]["times"]["forward"]["ours"]["us"] > 0


class FakeDevice:
    """Records launches as a profiler would, in no useful order, and can lose one."""

    def __init__(self, lose=None):
        self.kernels, self.lose = [], lose

    def launch(self, name, us=1.0):
        start = self.kernels[-1].end_us + 5 if self.kernels else 0.0
        self.kernels.append(Kernel(name, start, start + us))

    @contextlib.contextmanager
    def profile(self):
        recorded = []
        yield recorded
        recorded += [kernel for index, kernel in enumerate(self.kernels) if index != self.lose][::-1]

    def clock(self):
        return clocks.DeviceClock(self.profile, lambda: self.launch("begin"), lambda: self.launch("end"))


def test_kernels_go_to_the_call_that_launched_them():
    device = FakeDevice()
    clock = device.clock()

    def fails_halfway():
        device.launch("fusion", 500)
        raise MemoryError

    with clock.session():
        for _ in range(3):
            device.launch("fusion", 1000)  # a warm-up
            clock.time("one", lambda: device.launch("fusion", 10))
            with pytest.raises(MemoryError):
                clock.time("failed", fails_halfway)
            clock.time("two", lambda: [device.launch("fusion", 3), device.launch("Memset", 4)])
    assert {key: clocks.summarise(samples) for key, samples in clock.samples.items()} == {
        "one": {"us": 10, "spread": 0, "kernels": 1},
        "two": {"us": 7, "spread": 0, "kernels": 2},
    }


@pytest.mark.parametrize("lost", range(1, 9))
def test_a_lost_record_is_an_error(lost):
    device = FakeDevice(lose=lost)
    clock = device.clock()
    with pytest.raises(AttributionError):
        with clock.session():
            for _ in range(2):
                clock.time("call", lambda: device.launch("fusion"))
        clocks.summarise(clock.samples["call"])


def test_a_kernel_named_like_a_marker_is_an_error():
    device = FakeDevice()
    clock = device.clock()
    with pytest.raises(AttributionError), clock.session():
        clock.time("call", lambda: [device.launch("fusion"), device.launch("end")])


def test_overlapping_kernels_count_once():
    assert clocks.busy_us([Kernel("a", 0, 10), Kernel("b", 2, 4), Kernel("c", 8, 12), Kernel("d", 20, 21)]) == 13


def test_kernels_are_listed_for_one_of_a_calls_layers():
    sample = [Kernel("void jax_rope::project<2>(Problem)", 0, 6), Kernel("fusion_1", 6, 7), Kernel("fusion_2", 7, 10)]
    assert clocks.list_kernels(sample * 2, repeats=2) == "1 x jax_rope::project<2> 6.0; 2 x fusion 2.0"


def test_chosen_contenders_are_timed_and_listed_but_not_recorded(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(results, "RESULTS", tmp_path)
    monkeypatch.setattr(fallback, "jobs", lambda _: [CORE["decode"]])
    monkeypatch.setattr(fallback, "keep_freed_memory", lambda: None)
    assert command.main(["fallback", "--contenders", "^ours$", "--kernels"]) == 0
    printed = capsys.readouterr().out
    assert "  ours, forward: 1 x " in printed and "xla µs" in printed and "jnp" not in printed
    assert not list(tmp_path.iterdir())


def test_only_gpu_streams_are_read_from_a_profile():
    def plane(name, line):
        event = "events { metadata_id: 1 offset_ps: 2000000 duration_ps: 3000000 }"
        names = 'event_metadata { key: 1 value { id: 1 name: "fusion" } }'
        return f'planes {{ name: "{name}" lines {{ name: "{line}" {event} }} {names} }}'

    planes = [("/device:GPU:0", "Stream #13(Compute)"), ("/device:GPU:0", "XLA Ops"), ("/host:CPU", "Stream")]
    data = jax.profiler.ProfileData.from_text_proto(" ".join(plane(*names) for names in planes))
    assert timing.device_activity(data) == [Kernel("fusion", 2, 5)]


def test_a_layers_time_leaves_out_matmuls_and_attention():
    sample = [
        Kernel("nvjet_tst_256x128", 0, 400),
        Kernel("void jax_rope::rotate<float>(Problem)", 400, 440),
        Kernel("Memset", 450, 458),
        Kernel("cudnn_generated_fort_native_sdpa", 460, 1260),
    ]
    summary = layers.per_layer([sample] * 3)
    assert (summary["us"], summary["step_us"]) == (48 / LAYERS, 1248 / LAYERS)


def test_a_table_takes_the_fastest_rival_in_each_direction():
    times = {
        "forward": {"ours": {"us": 10}, "jnp/a": {"us": 9.8}, "jnp/b": {"us": 50}},
        "backward": {"ours": {"us": 10}, "jnp/a": {"us": 90}, "jnp/b": {"us": 30.2}, "jnp/c": {"error": "planted"}},
    }
    text = tables.listing("job", [{"job": "a", "about": "a job", "times": times}], tables.BESIDE_JNP)
    assert text.splitlines()[-1] == "| a job | 10.0 / 10.0 | 9.80 / 30.2 | 0.98x / 3.02x |"


def test_prefill_rows_become_a_range_for_each_dtype_that_names_the_slowest_layout():
    def row(layout, kind, us):
        job = CACHES[f"prefill/{layout}/{kind}"]
        return {"job": job.name, "about": job.about, "times": {"forward": {"ours": {"us": us}, "copy/a": {"us": 9}}}}

    rows = [row("bshd", "int8", 10), row("hpsd", "int8", 18), row("bshd", "quantized-int8", 12)]
    result = {"suite": "caches", "device": "", "date": "", "versions": {}, "smoke": False, "complete": True}
    lines = tables.render(result | {"rows": rows}).splitlines()[-2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["int8", "2", "50% to 90%", "`hpsd`, 18.0 µs"],
        ["Quantized int8", "1", "75% to 75%", "`bshd`, 12.0 µs"],
    ]


def test_the_published_tables_are_those_of_the_stored_results():
    manual, full = ((ROOT / page).read_text(encoding="utf-8") for page in REPORT_PAGES)
    stored = [results.load(path) for path in results.RESULTS.glob("*.json")]
    assert stored
    for result in stored:
        assert tables.render(result) in full, "run `python -m benchmarks.report`"
        assert (tables.summary(result) in manual) == (f"<!-- {result['suite']} -->" in manual)


def report_into(folder, found):
    """The manual's page, the full tables and the README, as the report leaves copies of them."""
    pytest.importorskip("matplotlib")
    from benchmarks import report

    pages = [folder / page for page in (*REPORT_PAGES, "README.md")]
    for page in pages:
        if not page.exists():
            page.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / page.relative_to(folder), page)
    report.write(found, folder)
    return [page.read_text(encoding="utf-8") for page in pages]


def test_the_headline_names_the_latest_card_of_each_row_and_takes_the_faster_jnp(tmp_path):
    def result(suite, job, device, date):
        times = {"inference": {"ours": {"us": 10}, "jnp/a": {"us": 30}, "jnp packed": {"us": 20}}}
        heading = {"suite": suite, "device": device, "platform": "gpu", "date": date, "versions": {}}
        return heading | {"smoke": False, "complete": True, "rows": [{"job": job, "about": suite, "times": times}]}

    h100, h200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
    found = [result("projection", "matmul/1024", h100, "1"), result("generate", "qwen3", h100, "1")]
    found += [result("decode_step", "1024/1", card, "2") for card in (h100, h200)]
    manual, _, readme = report_into(tmp_path, [*found, result("generate", "qwen3", h200, "2")])
    lines = readme.partition("<!-- headline -->\n\n")[2].partition("\n\n")[0].splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["whole model, one token: generate", "10.0", "2.00x", "H200"],
        ["decode step: decode_step", "10.0", "2.00x", "H200"],
        ["projection: projection", "10.0", "2.00x", "H100"],
    ]
    assert "No result has been recorded for `decode_loop`, `training`, `core`." in readme
    assert all(tables.summary(each) in manual for each in found)


def test_a_smoke_run_becomes_tables_and_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import report

    folder = tmp_path / "results"
    only = "^qkv-norm$|^gemma-4$|^matmul/64$|^decode/hpsd/q|^phi-2/|^native$|^float32$|^eager$"
    only += "|^64/(3|hde|0|none|2/scan)$|^qwen3$"
    suites = ["core", "steps", "caches", "projection", "sweep", "accuracy", "overhead"]
    suites += ["variants", "busy", "training", "decode_step", "decode_loop", "generate"]
    arguments = ["--smoke", "--out", str(folder), "--contenders", "^(ours|plain|matmul|jnp/split)$", "--only"]
    assert command.main([*suites, *arguments, only]) == 0
    assert command.main(["core", *arguments, "^decode$"]) == 0
    found = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.iterdir())]
    assert [result["suite"] for result in found] == sorted(suites)
    assert [row["job"] for row in found[sorted(suites).index("core")]["rows"]] == ["qkv-norm", "decode"]
    with pytest.raises(SystemExit):
        report.main(["--results", str(folder)])  # it never publishes a smoke run

    manual, full, readme = pages = report_into(tmp_path, found)
    assert all(tables.render(result) in full for result in found)
    assert all(f"<!-- {suite} -->" in full for suite in command.SUITES)
    assert "<!-- fallback -->\n\nNo result has been recorded." in manual
    titles = "whole model", "whole layer", "training:", "projection:", "QK-norm and rotation"
    assert [readme.index(title) for title in titles] == sorted(map(readme.index, titles))
    images = {path.name for path in (tmp_path / "docs" / "images").iterdir()}
    assert images == {"accuracy.png"}
    assert report_into(tmp_path, found) == pages


def test_the_demo_accepts_the_library_and_rejects_a_wrong_rotation(monkeypatch, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]
    assert main(2, 8) == 0
    assert capsys.readouterr().out.count(" ok ") == 4
    monkeypatch.setitem(main.__globals__, "apply_rope", lambda qk, positions, rope: qk)
    assert main(2, 8) == 1
