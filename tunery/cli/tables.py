"""Plain tables for a terminal, and the one of a model's functions."""

import itertools
from collections.abc import Sequence

from rich.console import Console

from tunery.core.jobs import FunctionReport, Job
from tunery.core.words import counted
from tunery.measure.timing import format_time

LEAST_SHARE_SHOWN = 0.005  # of a guessed function
HEADS = ["share", "calls", "of roof", "before", "after", "rule", "trials", "function"]


def print_table(console: Console, heads: list[str], rows: list[list[str]]) -> None:
    """Rich's tables cut long names to the terminal's width, even in a pipe."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    is_used = [any(column[1:]) or not rows for column in zip(heads, *rows, strict=True)]
    for row in (heads, *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        line = "  ".join(itertools.compress(cells, is_used))
        console.print(line.rstrip(), style="dim" if row is heads else None)


def print_functions(console: Console, job: Job) -> None:
    """A range gets a table for each tuned size."""
    functions, labels = job.functions or [], job.workload.get("sampled_at", {}).values()
    tables = {
        f"\nAt {label}:": [(x, x.shares[label]) for x in functions if label in x.shares]
        for label in labels
    } or {"": [(each, each.share) for each in functions]}
    is_printed = False
    for title, shares in tables.items():
        rows = [
            _row(each, share, job.state.finished)
            for each, share in sorted(shares, key=lambda pair: -(pair[1] or 0))
            if each.state != "guessed" or (share or 0) >= LEAST_SHARE_SHOWN
        ]
        if rows:
            console.print(title)
            print_table(console, HEADS, rows)
            is_printed = True
    console.print(_legend(functions) if is_printed else "", style="dim")
    for each in functions:
        if each.error:
            console.print(f"{each.name}: {each.error}")
    names = {each.function for each in functions}
    if guessed := names - {each.function for each in functions if each.state != "guessed"}:
        console.print(
            f"Guessed: {len(guessed)} of {counted(len(names), 'function')}, which --json lists. A "
            "guessed function had little to gain, or got no trial. It has the compiler's first "
            "guess, which is checked with the whole model."
        )
    if any(each.state == "reused" for each in functions):
        console.print(
            "A reused function takes a kernel that was found before. "
            "Use --retune to search for a faster one."
        )


def _row(function: FunctionReport, share: float | None, has_ended: bool) -> list[str]:
    state = "not tuned" if has_ended and function.state == "waiting" else function.state
    return [
        "" if share is None else f"{share:.1%}",
        str(function.calls),
        f"{function.roof_share:.0%}" if function.roof_share else "",
        _cost(function.untuned_s, function.untuned_packets),
        _cost(function.latency_s, function.packets) or ("not timed" if function.rule else ""),
        function.rule or "",
        str(function.trials_done) if state in ("tuning", "tuned") else state,
        function.function,
    ]


def _legend(functions: Sequence[FunctionReport]) -> str:
    lines = [
        "Each row is one function of the model. Its rule is the family of kernels that its best",
        "kernel comes from, and its trials are the candidate kernels that were tried.",
    ]
    if any(each.share for each in functions):
        lines.append("Share is its part of the model's cost. Before and after are for one call.")
    if any(each.roof_share for each in functions):
        lines.append("The roof is the most speed that this device's arithmetic and memory allow.")
    if any(each.packets for each in functions):
        lines.append("Packets are groups of instructions, counted by an emulator, and not times.")
    return "\n".join(lines)


def _cost(seconds: float | None, packets: int | None) -> str:
    return counted(packets, "packet") if packets else format_time(seconds) if seconds else ""
