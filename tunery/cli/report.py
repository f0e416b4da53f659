"""What the commands print about jobs."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic_core import to_json
from rich.console import Console
from rich.text import Text

from tunery.backends.registry import backend_for
from tunery.cli.tables import print_functions, print_table
from tunery.compiler.dimensions import label_of
from tunery.core.comparison import (
    WEIGHTS_ELSEWHERE,
    Comparison,
    Outcome,
    OutputReport,
    PrecisionReport,
    SizeReport,
    unchecked,
)
from tunery.core.jobs import Best, Device, Job, Outlook
from tunery.core.results import VerifiedOn
from tunery.core.words import counted
from tunery.logs.snippets import command_to_check, snippet_for_job
from tunery.measure.timing import format_time

OUTPUTS_SHOWN = 8
OUTLOOKS = {
    Outlook.PROMISING: "More time may help: functions that hold much of the time are far from the "
    "roof. Run this again with --retune and a larger budget.",
    Outlook.POOR: "More time is unlikely to help much.",
    Outlook.EXHAUSTED: "The search stopped early, since no function was worth another trial.",
}
WHAT_A_LOG_HOLDS = "the best kernels, with scripts that build them"


def format_speed(best: Best) -> str:
    if best.packets:
        return counted(best.packets, "instruction packet")
    if best.latency_s is None:
        return "not timed"
    return format_time(best.latency_s) + (f", {best.gflops:.4g} GFLOP/s" if best.gflops else "")


def plain_console(stderr: bool) -> Console:
    """Users' text is never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(to_json(value, indent=2).decode(), flush=True)


def print_report(
    console: Console,
    job: Job,
    out: Path | None,
    top: int | None,
    source: Path | None = None,
    server: str | None = None,
) -> None:
    """With `top`, the records in a log, it also shows how to apply that log to `source`."""
    if job.functions:
        print_functions(console, job)
    for name, reason in job.workload.get("not_tunable", {}).items():
        console.print(f"{name}: built without tuning, since {reason}")
    if job.comparison and job.comparison.precision and job.comparison.precision.layers:
        _print_layers(console, job.comparison.precision.layers)
    if job.best and job.device:
        _print_best(console, job, job.best, job.device)
    elif not job.comparison:
        console.print(
            "Some functions have no kernel yet." if job.has_log else "The job has no kernel yet."
        )
        return
    print_comparison(console, job, server)
    if top is None:
        return
    if out:
        console.print(f"\n{where_the_log_is(out)}")
    else:
        console.print(f"\nTo get the log ({WHAT_A_LOG_HOLDS}), run:")
        where = ["--server", server] if server else []
        console.print("  " + shlex.join(["tunery", "download", job.id, *where, "--out", "log"]))
    if snippet := snippet_for_job(job, out or Path("log"), source):
        console.print(f"This Python applies the log. It needs TVM, but not Tunery:\n\n{snippet}")


def where_the_log_is(out: Path) -> str:
    return f"The log ({WHAT_A_LOG_HOLDS}) is in the folder {out}."


def print_comparison(console: Console, job: Job, server: str | None = None) -> None:
    if job.functions is None or not job.state.finished:
        return
    found = job.compiled.comparison if job.compiled and job.lacks_comparison else None
    found = found or job.comparison or unchecked(WEIGHTS_ELSEWHERE)
    verdicts = {
        Outcome.AGREES: f"agrees with {found.source}"
        + " on the graph in these precisions" * bool(found.precision),
        Outcome.FAILED: f"FAILED: {found.reason}",
        Outcome.UNCHECKED: f"not checked: {found.reason}",
    }
    rows = [("model", verdicts[found.outcome])]
    if found.reason == WEIGHTS_ELSEWHERE and (command := command_to_check(job)):
        rows.append(("", command + (f" --server {shlex.quote(server)}" if server else "")))
    outputs = sorted(found.outputs, key=lambda output: output.agrees)
    rows += [("output", _describe_output(output)) for output in outputs[:OUTPUTS_SHOWN]]
    if outputs[OUTPUTS_SHOWN:]:
        rows.append(("", f"and {len(outputs) - OUTPUTS_SHOWN} more, which --json lists"))
    rows += _precision_rows(found.precision) if found.precision else []
    rows += [("branch", f"not checked: no input reached {name}") for name in found.unreached]
    rows += [("" if place else "speed", line) for place, line in enumerate(speed_lines(found))]
    rows += _rows_by_size(found.sizes)
    rows += [("" if place else "search", line) for place, line in enumerate(_search_lines(job))]
    if found.inputs and found.device:
        rows.append(("run on", f"{found.inputs}; {found.device}"))
    console.print(f"\nThe built model of job {job.id}, compared with your original", style="bold")
    _print_rows(console, rows)


def _precision_rows(found: PrecisionReport) -> list[tuple[str, str]]:
    error = "infinite" if found.error is None else f"at most {found.error:.3g}"
    judged = f"{counted(found.examples, 'example')} that did not calibrate it"
    rows = [
        ("error", f"{error} against your original, on {judged}; the bound is {found.max_error:g}")
    ]
    if found.reverted:
        layers = counted(len(found.reverted), "layer")
        rows.append(("", f"{layers} went back to float32 to keep it, which an earlier log lacks"))
    counts = Counter(found.layers.values()).most_common()
    summary = ", ".join(f"{count} in {precision}" for precision, count in counts)
    return [*rows, ("layers", summary or "none has float32 weights that could be rounded")]


def _print_layers(console: Console, layers: Mapping[str, str]) -> None:
    names = sorted(layers, key=lambda name: [part.zfill(9) for part in re.split(r"(\d+)", name)])
    console.print()
    rows = [[layers[name], name if name.isprintable() else repr(name)] for name in names]
    print_table(console, ["precision", "layer, by its output"], rows)


def speed_lines(found: Comparison) -> list[str]:
    """The speed beside the source's, with any loss and any doubt spelled out."""
    if not (speed := found.speed_vs_source) or not found.latency_s or not found.source_latency_s:
        return []
    ours, theirs = format_time(found.latency_s), format_time(found.source_latency_s)
    lines = [f"{speed:.2f}x the speed of {found.source}"]
    if (worst := found.worst_size) is None:
        lines[0] += f": {ours} against {theirs} for one inference (measured)"
    else:
        lines[0] += " (the geometric mean over the sizes, measured)"
        lines.append(f"{worst.speed:.2f}x at the worst size, {label_of(worst.sizes)}")
    losses = sum((each.speed or 1) < 1 for each in found.sizes)
    if found.busy:
        lines.append("The machine was too busy to tell: other programs took the CPU meanwhile.")
    if speed < 1:
        lines.append("The built model was SLOWER than its source.")
    elif losses:
        lines.append(f"The built model was SLOWER than its source at {counted(losses, 'size')}.")
    return lines


def _search_lines(job: Job) -> list[str]:
    """What the search has gained, and whether to give it more time."""
    lines, found = [], job.comparison
    if found and (speed := found.speed_vs_first_guess):
        lines.append(f"the tuned model ran at {speed:.2f}x the first guess's speed (measured)")
        lines += ["The first guess was faster, so the library has that."] * found.keeps_first_guess
    return lines + ([OUTLOOKS[job.outlook]] if job.outlook else [])


def _rows_by_size(reports: Sequence[SizeReport]) -> list[tuple[str, str]]:
    agreeing = sum(report.outcome == Outcome.AGREES for report in reports)
    rows = [("sizes", f"the outputs agree at {agreeing} of {counted(len(reports), 'size')} tried")]
    for report in reports:
        ours, theirs, label = report.latency_s, report.source_latency_s, label_of(report.sizes)
        if ours and theirs:
            times = f"{format_time(ours)} against {format_time(theirs)}"
            rows.append(("", f"{label}: {theirs / ours:.2f}x the speed, {times}"))
        elif report.reason:
            rows.append(
                ("", f"{label}: not checked, since the original did not run: {report.reason}")
            )
    return rows if reports else []


def _describe_output(output: OutputReport) -> str:
    if output.largest_error is None:
        return f"{output.name}: its shape or dtype differs"
    error = f"differs by at most {output.largest_error:.2g}" if output.largest_error else "is equal"
    subject = output.name if output.agrees else f"{output.name} is wrong. Where both are finite, it"
    return f"{subject} {error}, on values as large as {output.largest_value:.3g}"


def _result_of(job: Job) -> str:
    if job.comparison and (speed := job.comparison.speed_vs_source):
        return f"{speed:.2f}x its source's speed"
    return format_speed(job.best) if job.best and not job.workload.get("sampled_at") else ""


def print_jobs(console: Console, jobs: Sequence[Job]) -> None:
    rows = [
        [
            job.id,
            job.state,
            str(job.trials_done),
            _result_of(job),
            job.title,
        ]
        for job in jobs
    ]
    print_table(console, ["job", "state", "trials", "best", "workload"], rows)


def _print_best(console: Console, job: Job, best: Best, device: Device) -> None:
    is_ranged = bool(job.workload.get("sampled_at"))
    rows = {
        "latency": f"{format_time(best.latency_s)} ({best.timing})"
        if best.latency_s
        else "not timed"
    }
    if best.packets:
        meaning = "groups of instructions, counted by an emulator; this is not a time"
        rows = {"packets": f"{best.packets:,} ({meaning})"}
    if best.gflops and not is_ranged:
        rows["speed"] = f"{best.gflops:.4g} GFLOP/s"
    if job.speed_vs_numpy:
        rows["NumPy"] = f"{job.speed_vs_numpy:.2f}x NumPy's speed"
    if packing := _describe_packing(job, best, device):
        rows["weights"] = packing
    if not job.functions:
        rows["rule"] = f"{best.rule} (the family of kernels that this one comes from)"
    elif is_ranged:  # a sum over its sizes is the time of no call
        rows.pop("latency", None)
    elif best.latency_s:
        rows["latency"] = f"{format_time(best.latency_s)} (the sum of its timed functions)"
    if best.rewrite and not is_ranged:
        rows["kernels" if job.functions else "kernel"] = (
            "include replacements: new functions that compute the same results in another way"
            if job.functions
            else "a replacement: a new function that computes the same result in another way"
        )
    if best.plain_rule:
        speed = format_time(best.plain_latency_s) if best.plain_latency_s else "not timed"
        rows["fallback"] = (
            "TVM's compile_tir cannot apply a replacement, so it gets the best schedule "
            f"of your own function ({speed}, from the rule {best.plain_rule})"
        )
    if best.tolerance > 1:
        rows["errors"] = (
            f"rounding errors may reach {best.tolerance:g} times the usual tolerance; "
            "--strict forbids such kernels"
        )
    rows["results"] = _describe_check(job, best, device)
    detail = backend_for(device.target).device_detail(device.target, device.threads)
    rows["device"] = f"{device.model or 'none attached'}, {detail}"
    rows["search"] = (
        f"{counted(job.trials_done, 'trial')} ({job.trials_failed:,} failed) "
        f"in {job.seconds_used:.1f} s"
    )
    console.print(
        f"\n{'Best' if job.state.finished else 'Best so far'} for {job.title}", style="bold"
    )
    _print_rows(console, rows.items())


def _describe_packing(job: Job, best: Best, device: Device) -> str | None:
    if not best.packs_ahead:
        return None
    meaning = "rearranged once, not on each call"
    if best.latency_s:
        meaning += ", and not in the latency"
    if not job.functions:
        return f"packed ahead ({meaning})"
    # For a model the flag only says that packing was allowed, and only a CPU's kernels pack.
    if backend_for(device.target).is_host:
        return f"packed ahead wherever a kernel needs that ({meaning})"
    return None


def _describe_check(job: Job, best: Best, device: Device) -> str:
    """Say what the kernels were compared with, and where they ran."""
    if not best.verified:
        if job.comparison and job.comparison.outcome == Outcome.FAILED:
            return "not verified: the model fails the comparison below"
        return f"not verified: {best.unverified_because or 'built, but never run'}"
    if job.functions and not any(each.rule for each in job.functions):
        return "verified as a whole model, by the comparison below"
    checked = "each tuned kernel verified" if job.functions else "verified"
    place = device.model
    names_its_emulator = backend_for(device.target).tunes_on_emulator
    if not place or (best.verified_on == VerifiedOn.EMULATOR and not names_its_emulator):
        place = "an emulator on the CPU, not on a GPU"
    return f"{checked} against reference outputs, on {place}"


def _print_rows(console: Console, rows: Iterable[tuple[str, str]]) -> None:
    for name, value in rows:
        console.print(Text.assemble((f"  {name:<9}", "dim"), value))
