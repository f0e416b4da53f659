"""The table and the plot."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.libraries import library_name
from benchmarks.suite import Case
from benchmarks.tuners import Tuned

TUNERY, PEER, LIBRARY, UNTUNED = "Tunery", "MetaSchedule", "library", "no trials"


@dataclass
class Result:
    case: Case
    tuned: dict[str, Tuned]
    times: dict[str, list[float]]
    untuned_wait_s: float

    def ratios(self, contender: str, baseline: str) -> list[float]:
        """Speed over the baseline's, round by round."""
        pairs = zip(self.times[contender], self.times[baseline], strict=True)
        return [theirs / ours for ours, theirs in pairs]

    def ratio(self, contender: str, baseline: str) -> float:
        return statistics.median(self.ratios(contender, baseline))

    def seconds_to_match_peer(self) -> float | None:
        """When Tunery first came within 5% of the peer's final speed."""
        needed = 0.95 / self.ratio(TUNERY, PEER)
        return next((wall for wall, share in self.tuned[TUNERY].curve if share >= needed), None)


def _spread(result: Result, baseline: str) -> str:
    ratios = result.ratios(TUNERY, baseline)
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def _cells(result: Result) -> dict[str, str]:
    operator, ours = result.case.operator, result.tuned[TUNERY]
    cells = {
        "Case": result.case.name + (" (packed ahead)" if result.case.constants else ""),
        "GFLOP/s": f"{operator.flops() / statistics.median(result.times[TUNERY]) / 1e9:.0f}",
        "Library": library_name(operator),
        "Speed over library": _spread(result, LIBRARY),
        "First record": f"{ours.curve[0][0]:.1f} s",
        "Trials": str(ours.trials),
        "Memory": f"{ours.peak_bytes / 2**30:.2f} GiB",
        "No trials: speed": f"{result.ratio(UNTUNED, TUNERY):.2f}",
        "No trials: wait": f"{result.untuned_wait_s:.1f} s",
    }
    if peer := result.tuned.get(PEER):
        matched = result.seconds_to_match_peer()
        cells["Speed over MetaSchedule"] = _spread(result, PEER)
        cells["Within 5% of it after"] = f"{matched:.1f} s" if matched else "never"
        cells["MetaSchedule's time"] = f"{peer.wall_s:.0f} s ({peer.trials} trials)"
    return cells


def table(results: Sequence[Result]) -> str:
    rows = [_cells(result) for result in results]
    means = {"Case": "geometric mean"}
    for rival in results[0].times.keys() - {TUNERY, UNTUNED}:
        mean = statistics.geometric_mean(result.ratio(TUNERY, rival) for result in results)
        means[f"Speed over {rival}"] = f"{mean:.2f}"
    untuned = statistics.geometric_mean(result.ratio(UNTUNED, TUNERY) for result in results)
    means["No trials: speed"] = f"{untuned:.2f}"
    if PEER in results[0].tuned:
        shares = [(r.seconds_to_match_peer() or math.inf) / r.tuned[PEER].wall_s for r in results]
        means["Within 5% of it after"] = f"{statistics.median(shares):.1%} of its time (median)"
    columns = list(rows[0])
    lines = [columns, ["---"] * len(columns)]
    lines += [[row.get(column, "") for column in columns] for row in [*rows, means]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(4 * columns, 2.8 * rows), layout="constrained")
    for place, result in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, place, title=result.case.name, xscale="log")
        for name, tuned in result.tuned.items():
            walls, shares = zip(*tuned.curve, (tuned.wall_s, 1.0), strict=True)
            speeds = [share * result.ratio(name, LIBRARY) for share in shares]
            axes.step(walls, speeds, where="post", label=name, linewidth=2)
        axes.axhline(1, color="grey", linestyle=":", label=library_name(result.case.operator))
        axes.set_xlim(left=1)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.legend(loc="lower left", fontsize="small")
    figure.supxlabel("wall time, start-up included (s)")
    figure.supylabel("best speed over the library's")
    figure.savefig(path, dpi=90)
