"""A sample of the onnx package's node tests. `python -m benchmarks.node_tests` runs them all."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.node_tests import REQUIRED_SHARE, Verdict, difference

pytestmark = pytest.mark.slow

SAMPLE, VARYING_SAMPLE, COMPILED_SAMPLE = 150, 100, 40


def run(folder, *options):
    """The rows of results, and what was printed."""
    results = folder / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks.node_tests", *options, "--results", results]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in results.read_text().splitlines()], done.stdout


def test_a_sample_with_sizes_that_vary_has_nothing_silently_wrong(tmp_path):
    rows, printed = run(tmp_path, "--varying", "--each-operator", f"--sample={VARYING_SAMPLE}")
    verdicts = [verdict for *_, (verdict, _) in rows]
    assert len(verdicts) == VARYING_SAMPLE and Verdict.FAILED not in verdicts, printed
    assert verdicts.count(Verdict.RIGHT) >= REQUIRED_SHARE * VARYING_SAMPLE, printed


def test_a_sample_has_nothing_silently_wrong_and_most_of_it_right(tmp_path):
    rows, printed = run(tmp_path, f"--sample={SAMPLE}")
    assert len(rows) == SAMPLE
    assert Verdict.FAILED not in {verdict for _, _, (verdict, _), _ in rows}, printed
    plain = [verdict == Verdict.RIGHT for _, is_plain, (verdict, _), _ in rows if is_plain]
    assert np.mean(plain) >= REQUIRED_SHARE, printed


def test_what_onnx_runtime_passes_it_also_passes_once_compiled(tmp_path):
    rows, printed = run(tmp_path, "--compile", f"--sample={COMPILED_SAMPLE}")
    outcomes = [tuple(outcome) for *_, outcome in rows]
    assert {verdict for verdict, _ in outcomes} <= {Verdict.RIGHT, Verdict.REFUSED}, printed
    assert outcomes.count((Verdict.RIGHT, "compiled")) >= COMPILED_SAMPLE / 3


@pytest.mark.parametrize(
    "wrong", [[1, 0, np.inf], [1.01, np.nan, np.inf], [1, np.nan, 1e38], [[1, np.nan, np.inf]]]
)
def test_the_judge_sees_a_wrong_value_or_shape(wrong):
    expected = np.array([1, np.nan, np.inf])
    assert difference([expected.copy()], [expected], 1e-3, 1e-7) is None
    assert difference([np.array(wrong)], [expected], 1e-3, 1e-7)
