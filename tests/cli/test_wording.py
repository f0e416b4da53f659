"""What reports say of counts, sizes, the emulator and packed weights."""

import io
from datetime import datetime

import pytest
from rich.console import Console

from tunery.cli.report import print_report
from tunery.core.comparison import Comparison, SizeReport
from tunery.core.errors import InvalidError
from tunery.core.jobs import Best, Device, FunctionReport, Job
from tunery.core.words import counted, readable_size
from tunery.workloads.tensors import TensorSpec, check_size

CPU = {"kind": "llvm"}
CUDA = {"kind": "cuda", "arch": "sm_90"}
ROCM = {"kind": "rocm", "mcpu": "gfx90a"}


def report(target, device_model=None, is_model=False, trials=0, comparison=None, **best):
    """The report on a finished job with an untimed kernel."""
    untimed = {"latency_s": None, "gflops": None, "timing": "none", "verified": True}
    untimed["rule"] = "plain"
    function = FunctionReport(
        **untimed,
        **dict.fromkeys(["error", "share", "untuned_s", "untuned_packets", "packets"]),
        name="dense",
        function="dense",
        calls=1,
        state="tuned",
        trials_done=0,
        seconds_used=0,
    )
    job = Job(
        **dict.fromkeys(["seconds", "waiting_for", "error", "speed_vs_numpy", "finished_at"]),
        id="1",
        state="succeeded",
        title="example",
        workload={"name": "example"},
        target=target,
        trials=trials,
        seed=0,
        trials_done=trials,
        trials_failed=0,
        seconds_used=0,
        best=Best(**untimed | best, knobs={}, trial_id=1),
        device=Device(model=device_model, threads=2, target=target),
        rules=[],
        functions=[function] if is_model else None,
        comparison=comparison,
        created_at=datetime(2026, 1, 1),
    )
    output = io.StringIO()
    print_report(Console(file=output, soft_wrap=True, markup=False), job, out=None, top=None)
    return output.getvalue()


def test_a_count_agrees_with_its_noun():
    assert [counted(n, "trial") for n in (0, 1, 1024)] == ["0 trials", "1 trial", "1,024 trials"]
    assert "1 trial (0 failed)" in report(CPU, "Zen", trials=1)
    assert "2 trials (0 failed)" in report(CPU, "Zen", trials=2)


@pytest.mark.parametrize(
    ("size", "text"),
    [(1, "1 byte"), (1000, "1,000 bytes"), (1536, "1.5 KiB"), (100 << 20, "100 MiB")],
)
def test_a_size_takes_the_largest_unit_that_fits(size, text):
    assert readable_size(size) == text


def test_a_size_just_past_its_limit_says_by_how_much():
    tensor = TensorSpec("x", (2**18 + 1,), "float32")
    with pytest.raises(InvalidError, match="past the limit of 1 MiB by 4 bytes"):
        check_size([tensor], 0, 1 << 20)


@pytest.mark.parametrize("is_model", [False, True])
@pytest.mark.parametrize("target", [CUDA, ROCM])
def test_verified_says_where_the_kernel_ran(target, is_model):
    def results(device_model):
        lines = report(target, device_model, is_model).splitlines()
        [line] = [line for line in lines if "verified" in line]
        return line

    assert results(None).endswith("on an emulator on the CPU, not on a GPU")
    assert results("Some GPU").endswith("on Some GPU")


def test_only_a_cpus_model_is_said_to_have_packed_weights():
    assert "packed ahead" in report(CPU, "Zen", is_model=True, packs_ahead=True)
    assert "packed" not in report(CPU, "Zen", is_model=True, packs_ahead=False)
    assert "packed" not in report(CUDA, is_model=True, packs_ahead=True)
    assert "packed" not in report(ROCM, is_model=True, packs_ahead=True)


@pytest.mark.parametrize(
    ("speeds", "busy", "said", "unsaid"),
    [
        (
            [1.11, 0.17],
            False,
            ["0.43x the speed", "0.17x at the worst size, n=1\n", "SLOWER"],
            "busy",
        ),
        ([4, 0.9], False, ["1.90x the speed", "SLOWER than its source at 1 size."], "busy"),
        ([2, 1.2], True, ["1.20x at the worst size", "too busy to tell"], "SLOWER"),
    ],
)
def test_a_ranges_headline_hides_no_loss(speeds, busy, said, unsaid):
    sizes = [
        SizeReport(sizes={"n": n}, outcome="agrees", latency_s=1, source_latency_s=speed)
        for n, speed in enumerate(speeds)
    ]
    times = {"latency_s": 1, "source_latency_s": speeds[0]}
    found = Comparison(outcome="agrees", source="Peer", sizes=sizes, busy=busy, **times)
    text = report(CPU, is_model=True, comparison=found)
    assert all(each in text for each in said) and unsaid not in text
