"""The `bench` and `demo` commands."""

import argparse
import json
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

import deep_gemm
from deep_gemm.benchmark import measure
from deep_gemm.benchmark.cases import CASTS, SUITES, Case
from deep_gemm.benchmark.results import OURS, Report, Result, summarize
from deep_gemm.benchmark.table import format_suite
from deep_gemm.benchmark.timing import between_pauses
from deep_gemm.cli import bench, demo
from deep_gemm.errors import InputError
from deep_gemm.runtime import hardware
from deep_gemm.testing.bench import Span

SMALL = [
    *(Case(kind, 132, 256, 512) for kind in ("dense", "wgrad", "linear")),
    *(Case(kind, 128, 256, 256, groups=3) for kind in ("contiguous", "ragged", "masked", "k_grouped")),
    *(Case(kind, 20, 256, 128) for kind in ("fine_blocks", "bf16", "skip_head_mid")),
    *(Case(f"bf16_{kind}", 64, 128, 128, groups=3) for kind in ("contiguous", "masked", "k_grouped")),
    *(Case(kind, 20, 128, 256, groups=3) for kind in ("heads", "transposed_heads", "fp8_heads")),
    *(Case(kind, 256, 0, 384) for kind in CASTS),
    Case("mxfp4_dense", 5, 256, 256),
    *(Case(f"mxfp4_{kind}", 20, 128, 256, groups=3) for kind in ("contiguous", "masked", "prepare")),
    *(Case("moe", tokens, 128, 256, 16, total) for tokens, total in ((20, 16), (1, 64))),
    Case("experts", 40, 128, 256, 16, 16),
    Case("logits", 40, 200, 128),
    Case("paged_logits", 2, 200, 128, groups=3),
    *(Case("prenorm", 20, 24, 512, splits) for splits in (1, 3)),
]


def result(ours, suite="mid", faults=None, **rivals):
    times = ({OURS: ours} if ours else {}) | rivals
    return Result(suite, "128x256x512", 10**9, 10**6, times, times, faults or {})


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(list(map(str, arguments))))


def test_the_small_cases_cover_every_suite():
    assert {case.kind for case in SMALL} == {case.kind for cases in SUITES.values() for case in cases}


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.kind)
def test_every_problem_passes_its_own_check(device, case):
    problem = measure.build(case, {OURS: deep_gemm}, device)
    calls, faults = measure.check(problem)
    faults.pop("cuBLASLt", None)  # It has block scales only on a GPU, and in a recent torch.
    assert not faults
    assert OURS in calls


def test_one_wrong_row_or_a_refusal_keeps_a_contender_out():
    def careless(a, b, d, compiled_dims):
        deep_gemm.fp8_gemm_nt(a, b, d)
        d[77] *= 1.02

    def refusing(a, b, d, compiled_dims):
        raise RuntimeError("no such shape\nand a long story")

    gemms = {OURS: deep_gemm.fp8_gemm_nt, "careless": careless, "idle": lambda *_, **__: None, "refusing": refusing}
    libraries = {name: SimpleNamespace(fp8_gemm_nt=gemm) for name, gemm in gemms.items()}
    calls, faults = measure.check(measure.build(SMALL[0], libraries, "cpu"))
    assert calls.keys() & gemms.keys() == {OURS}
    assert "wrong result" in faults["careless"] and "wrong result" in faults["idle"]
    assert faults["refusing"] == "RuntimeError: no such shape"


def test_a_peer_loads_under_another_name(tmp_path, monkeypatch):
    (tmp_path / "deep_gemm").mkdir()
    (tmp_path / "deep_gemm" / "__init__.py").write_text("from .settings import flags, set_pdl")
    (tmp_path / "deep_gemm" / "settings.py").write_text("flags = []\nset_pdl = flags.append")
    monkeypatch.setattr(measure, "_PEER_MODULE", tmp_path.name)
    libraries = measure.load_libraries(tmp_path)
    assert libraries[OURS] is deep_gemm
    assert libraries["DeepGEMM"].flags == [True]


def test_a_lone_call_runs_from_the_pause_to_its_last_kernel():
    pause = "at::cuda::spin_kernel(long)"
    spans = [Span(pause, 0, 10), Span("early", 8, 13), Span(pause, 14, 20), Span("a", 21, 29), Span("b", 22, 25)]
    assert between_pauses(spans) == [3, 8]


def test_ratios_are_over_the_fastest_rival():
    results = [result(1.0, a=8.0, b=9.0), result(2.0, b=1.0), result(5.0)]
    assert summarize(results) == pytest.approx((2.0, 2.0, 0.5))
    assert summarize([*results, result(None, faults={OURS: "wrong"}, a=1.0)]) is None


def test_each_of_several_rivals_gets_its_own_mean():
    table = format_suite("bf16", [result(1.0, a=8.0, b=2.0), result(2.0, a=1.0, b=16.0)])
    assert re.search(r"geometric mean +2.00 / 2.00 +4.00 / 4.00 +1.00 / 1.00", table)
    assert re.search(r"worst in a stream +0.50 +2.00 +0.50", table)


def test_a_cast_is_compared_with_a_copy_by_bandwidth():
    times = {OURS: 1.0, "copy": 1.0}
    cast = Result("quantize", "token", 0, 3 * 10**9, times, times, rival_share=4 / 3)
    assert (cast.rate(OURS, "GB/s"), cast.rate("copy", "GB/s"), cast.ratio(times)) == (3, 4, 0.75)


def test_a_saved_run_is_shown_and_drawn_again(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    results = [result(2e-6, DeepGEMM=3e-6), result(1e-6, "ragged", {"padded": "refused"})]
    Report("NVIDIA H100", "torch 2", results).save(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["summary"]["mid"]["worst"] == 1.5
    assert run(bench, "--from-json", tmp_path / "run.json", "--plot", tmp_path / "run.png") == 0
    output = capsys.readouterr().out
    assert re.search(r"128x256x512 +2.0 / 2.0 +3.0 / 3.0 +500 +1.50 / 1.50", output)
    assert "padded was not timed in 1 of 1 cases" in output
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stream": {OURS: None}}, "stream.ours` is null, but must be a positive number"),
        ({"alone": {OURS: "1e-6"}}, 'alone.ours` is "1e-6"'),
        ({"alone": {OURS: 0}}, "alone.ours` is 0"),
        ({"stream": {OURS: float("nan")}}, "stream.ours` is NaN"),
        ({"stream": [1e-6]}, "stream` is [1e-06], but must be an object"),
        ({"alone": {}}, "has a time for ours in only one of `stream` and `alone`"),
        ({"flops": True}, "flops` is true"),
        ({"case": 7}, "case` is 7, but must be text"),
        ({"faults": {"DeepGEMM": None}}, "faults.DeepGEMM` is null"),
        ({"rival_share": 0}, "rival_share` is 0"),
        ({"errors": {OURS: "3%"}}, 'errors.ours` is "3%"'),
        ({"steam": {}}, "steam` is no field"),
    ],
)
def test_a_bad_field_of_a_saved_result_is_named(tmp_path, fields, words):
    good = asdict(result(1e-6))
    (tmp_path / "run.json").write_text(json.dumps({"gpu": "H100", "software": "", "results": [good, good | fields]}))
    with pytest.raises(InputError, match=rf"`results\[1\].*{re.escape(words)}"):
        run(bench, "--from-json", tmp_path / "run.json")


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ([], "the file is [], but must be an object"),
        ({"gpu": None}, "`gpu` is null"),
        ({"gpu": "", "software": "", "results": {}}, "`results` is {}, but must be a list"),
        ({"gpu": "", "software": "", "results": [{}]}, "`results[0].suite` is missing"),
    ],
)
def test_a_file_of_another_form_is_refused(tmp_path, saved, words):
    (tmp_path / "run.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=re.escape(words)):
        run(bench, "--from-json", tmp_path / "run.json")


def test_our_own_fault_fails_the_command(tmp_path, capsys):
    Report("H100", "", [result(None, faults={OURS: "wrong result"}, DeepGEMM=1e-6)]).save(tmp_path / "run.json")
    assert run(bench, "--from-json", tmp_path / "run.json") == 1
    assert "FAILED 128x256x512: wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a Hopper GPU"),
        ("--compile-only", "needs a Hopper GPU"),
        ("--compile-only --json run.json", "gives no figures"),
        ("--shape 1 0 128", "must be positive"),
        ("--peer .", "holds no deep_gemm"),
        ("--json absent/run.json", "does not exist"),
        ("--json .", "is a folder"),
        ("--from-json absent.json", "not a readable file"),
    ],
)
def test_bench_refuses_before_it_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "current_gpu", lambda start_cuda: None)
    with pytest.raises(InputError, match=message):
        run(bench, *arguments.split())


def test_a_picture_of_an_unknown_format_is_refused_before_timing(tmp_path):
    pytest.importorskip("matplotlib")
    with pytest.raises(InputError, match=r"run.html, but must end in one of .*\.png"):
        run(bench, "--plot", tmp_path / "run.html")


def test_every_suite_that_is_asked_for_is_shown_or_said_to_be_absent(tmp_path, capsys):
    path = tmp_path / "run.json"
    Report("H100", "", [result(1e-6, suite) for suite in ("decode", "mid", "large")]).save(path)
    run(bench, "--from-json", path, "--suites", "mid", "mxfp4", "--suites", "large", "--json", tmp_path / "some.json")
    assert list(Report.load(tmp_path / "some.json").suites()) == ["mid", "large"]
    assert "has no results for mxfp4" in capsys.readouterr().out


def test_a_run_that_is_cut_short_keeps_its_finished_suites(tmp_path, monkeypatch):
    def interrupted(suite, *_):
        if suite == "mid":
            raise KeyboardInterrupt
        return result(1e-6, suite)

    monkeypatch.setattr(hardware, "current_gpu", lambda start_cuda: hardware.Gpu("H100", (9, 0), 132))
    monkeypatch.setattr(bench, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(bench, "--suites", "large", "mid", "--json", tmp_path / "run.json")
    assert [each.suite for each in Report.load(tmp_path / "run.json").results] == ["large"] * len(SUITES["large"])


@pytest.mark.gpu
@pytest.mark.heavy
def test_bench_times_every_way_of_launching(tmp_path, monkeypatch):
    monkeypatch.setitem(SUITES, "linear", [Case("linear", 2048, 2048, 2048), Case("token+T", 2048, 0, 2048)])
    assert run(bench, "--quick", "--suites", "linear", "--shape", 128, 2048, 2048, "--json", tmp_path / "run.json") == 0
    results = Report.load(tmp_path / "run.json").results
    assert len(results) == 3
    assert all(result.stream[OURS] > 0 and result.alone[OURS] > 0 for result in results)


@pytest.mark.heavy
def test_the_demo_says_where_it_ran(device, monkeypatch, capsys):
    if device == "cpu":
        monkeypatch.setattr(hardware, "current_gpu", lambda start_cuda: None)
    assert run(demo) == 0
    output = capsys.readouterr().out
    words = ["no Hopper GPU", "compiled", "reference"] if device == "cpu" else [torch.cuda.get_device_name(), "TFLOPS"]
    assert all(word in output for word in [*words, "checked"])
