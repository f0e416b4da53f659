"""Gives each function whose sizes vary one kernel, which chooses its knobs by the size of a call.

The knobs are those of the samples' records, and change halfway between two samples.

All of a function's tilings read constant weights in one layout, so one copy is enough. If its
samples disagree about Winograd's method, the choice that is estimated fastest over all stands.
"""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..dimensions import Range, Sizes, usual_sizes
from ..kernels.cpu.choice import kernel_from, variants_of
from ..kernels.cpu.machine import is_cpu
from ..kernels.gpu.any_size import Loops, tiling_of
from ..kernels.knobs import Knobs
from ..passes.ranges import ranges_of
from ..tir.attributes import TILING
from .samples import CallSite, Sample, samples_in

Tuned = tuple[Sample, Knobs | None]  # with the knobs of its record


class Choices(NamedTuple):
    kernels: dict[Any, Any]  # by the functions' global variables
    guessed: set[str]  # the functions that have no record
    switches: list[Sizes]  # the sizes on both sides of each change of knobs
    samples: list[Sample]


class Options(NamedTuple):
    """A function's kernel at each of some samples, and how to join them."""

    measure: Any
    variants: list[tuple[Sample, Any, Any]]  # each also with what tells it from the others
    joined: Callable[[Sequence[Any], Sequence[int]], Any]


def choose_kernels(
    module: Any, target: Any, kernel_of: Callable[[Any], Any], strict: bool = True
) -> Choices:
    """`kernel_of` gives a sample's recorded kernel, or None."""
    found: dict[Any, list[Tuned]] = {}
    usual = usual_sizes(ranges := ranges_of(module))
    larger = [usual | {name: n} for name, each in ranges.items() for n in each.beyond_samples()]
    choices = Choices({}, set(), [], samples_in(module, larger))
    for sample in choices.samples:
        text = (kernel := kernel_of(sample.function)) and kernel.attrs.get(TILING)
        found.setdefault(sample.site.variable, []).append((sample, text and json.loads(text)))
    for variable, samples in found.items():
        if not any(knobs for _, knobs in samples):
            choices.guessed.add(variable.name_hint)
        own = module[variable]
        options = _on_cpu(own, target, samples, strict) if is_cpu(target) else _on_gpu(own, samples)
        if not options.variants:
            continue
        # Of two samples with one measure, the later is the larger in another way.
        at = {s.site.value_of(options.measure, s.sizes): rest for s, *rest in options.variants}
        changes = {a: b for a, b in itertools.pairwise(sorted(at)) if at[a][1] != at[b][1]}
        limits = [math.isqrt(a * b) for a, b in changes.items()]
        kernel = options.joined([at[size][0] for size in (*changes, max(at))], limits)
        choices.kernels[variable] = kernel.with_attr("tirx.is_scheduled", True)
        for limit in limits:
            around = _sizes_around(limit, options.measure, samples[0][0].site, ranges)
            choices.switches.extend(each for each in around if each not in choices.switches)
    return choices


def _on_cpu(function: Any, target: Any, samples: Sequence[Tuned], strict: bool) -> Options:
    given = [(each.site.values_at(each.sizes), knobs) for each, knobs in samples]
    variants = variants_of(function, target, given, strict)
    own = [(sample, each, each.key) for (sample, _), each in zip(samples, variants, strict=True)]
    return Options(variants[0].family.measure(), own, kernel_from)


def _on_gpu(function: Any, samples: Sequence[Tuned]) -> Options:
    loops, own = Loops(function), [(s, tiling_of(knobs), knobs) for s, knobs in samples if knobs]
    return Options(loops.work, own, loops.kernel)


def _sizes_around(
    limit: int, work: Any, site: CallSite, ranges: Mapping[str, Range]
) -> Iterator[Sizes]:
    usual = usual_sizes(ranges)
    for name, each in ranges.items():
        sizes = [usual | {name: size} for size in (each.low, each.high)]
        if site.value_of(work, sizes[0]) <= limit < site.value_of(work, sizes[1]):

            def work_at(size: int, name: str = name) -> int:
                return site.value_of(work, usual | {name: size})

            above = bisect.bisect_right(range(each.high + 1), limit, lo=each.low, key=work_at)
            yield from (usual | {name: size} for size in (above - 1, above))
