"""The steps of `compiling` that run ONNX Runtime or TVM, and so may crash."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunery.compiler.check.agreement import Array
from tunery.compiler.check.bound import relative_error
from tunery.compiler.check.comparison import Check
from tunery.compiler.check.onnx_source import OnnxSource
from tunery.compiler.check.source import Reference
from tunery.compiler.dimensions import Sizes, ranges_in, samples_of, usual_sizes
from tunery.compiler.onnx.loading import input_shapes
from tunery.core.comparison import Comparison, Outcome, OutputReport, SizeReport
from tunery.core.compiled import KERNELS_FILE, MODEL_FILE, Race
from tunery.core.errors import InvalidError, summary_of
from tunery.custom_ops import library, partition
from tunery.custom_ops.assembly import assembled
from tunery.custom_ops.graphs import Graph, save
from tunery.custom_ops.library import Compiled
from tunery.custom_ops.parts import Part, Partition
from tunery.custom_ops.programs import UnrunnableError
from tunery.custom_ops.sessions import Feed, session_of, with_fixed_draws
from tunery.measure.turns import median_seconds, times_in_turns
from tunery.models.onnx_files import naming_the_cause, read_onnx
from tunery.models.source_files import SourceFile

MOST_EXAMPLES_RACED = 4
# A part must be this much faster at a size, which is more than timing's noise.
MARGIN = 1.02


def _read(file: SourceFile) -> Any:
    return read_onnx(file.path, file.path.name, file.is_local)


def cut(
    file: SourceFile, name: str, examples: Sequence[Path], folder: Path, threads: int
) -> Partition:
    """If the source cannot be run here, all of it stays."""
    model, ranges = _read(file), ranges_in(file.dims)
    with naming_the_cause(name, file.is_local):
        input_shapes(model.graph, file.dims, usual_sizes(ranges))

    def time_of(path: Path, feeds: Sequence[Feed]) -> float:
        session = session_of(path, threads=threads)
        return sum(median_seconds(functools.partial(session.run, None, x)) for x in feeds[:1])

    try:
        feeds = _feeds(OnnxSource(model, file.dims), examples, threads)
        return partition.partition(model, file.dims, feeds, folder, time_of)
    except InvalidError:
        raise
    except Exception as error:  # ONNX Runtime refuses with errors of its own
        operators = {at: node.op_type for at, node in enumerate(model.graph.node)}
        cause = f"the model could not be tried here: {summary_of(error):.300}"
        return Partition([], dict.fromkeys(operators, cause), operators, [], {})


def _feeds(source: OnnxSource, examples: Sequence[Path], threads: int) -> list[Feed]:
    """Some of the examples, and random inputs at the tuned sizes and at each range's top."""
    reference, ranges = Reference(source, threads), source.ranges()
    given = sorted(reference.examples(examples), key=lambda each: sum(x.size for x in each[1]))
    middle, step = len(given) // 2, -(-len(given) // MOST_EXAMPLES_RACED) or 1
    sets = [arrays for _, arrays in (given[middle:] + given[:middle])[::step]]
    tops = (usual_sizes(ranges) | {name: each.high} for name, each in ranges.items())
    # The middle of the list comes first, since the first inputs stand for the usual ones.
    sizes = list({tuple(x.values()): x for x in (*samples_of(ranges), *tops)}.values()) or [{}]
    sizes.insert(0, sizes.pop(len(sizes) // 2))
    drawn = [reference.random_inputs(each) for each in sizes]
    # Such an input may be a setting, like a voice's speed, on which the sizes inside depend.
    kept = {at: sets[0][at] for at in reference.describe().fixed_floats} if sets else {}
    for arrays in (each for each in drawn if not isinstance(each, str)):
        sets.append([kept.get(at, array) for at, array in enumerate(arrays)])
    if not sets:
        raise ValueError(drawn[0])
    names = [each.name for each in source.signature(usual_sizes(ranges))]
    return [dict(zip(names, each, strict=True)) for each in sets]


def _loaded(paths: Sequence[Path], names: Sequence[str]) -> list[Feed]:
    return [dict(zip(names, np.load(path).values(), strict=True)) for path in paths]


def compile_part(part: Part, log: Path) -> Compiled | str:
    """Or why it cannot be a custom operator."""
    try:
        return library.compile_part(part, log, part.file.with_name("compiled"))
    except UnrunnableError as error:
        return str(error)


def _times(source: Any, ours: Any, feeds: Sequence[Feed]) -> list[list[float]]:
    def timer(session: Any) -> Any:
        return lambda feed: median_seconds(functools.partial(session.run, None, feed))

    return times_in_turns([timer(source), timer(ours)], feeds)


def race(part: Part, compiled: Compiled, threads: int) -> tuple[list[Race], list[list[int]]]:
    """The part alone, beside its own nodes. Also gives the table that `library.link` takes."""
    folder, graph = compiled.folder, Graph(_read(SourceFile(part.file, "onnx")))
    alone = part._replace(nodes=list(range(len(graph.nodes))))
    library.link(folder / KERNELS_FILE, "race", [compiled], {})
    ours = session_of(assembled(graph, [alone], "race"), folder / KERNELS_FILE, threads)
    feeds = _loaded(part.examples, part.inputs)
    source, races, table = session_of(part.file, None, threads), [], []
    for feed, (theirs, own) in zip(feeds, _times(source, ours, feeds), strict=True):
        if theirs / own < MARGIN:  # to be sure, since a slow spell would lose the size for good
            theirs, own = map(min, zip((theirs, own), *_times(source, ours, [feed]), strict=True))
        sizes = [feed[part.inputs[place]].shape[axis] for place, axis in compiled.axes]
        named = dict(zip(compiled.sizes, sizes, strict=True))
        races.append(Race(sizes=named, speed=theirs / own, is_won=theirs / own >= MARGIN))
        table.append([*sizes, races[-1].is_won])
    return races, table


def write(
    file: SourceFile,
    parts: Sequence[tuple[Part, Compiled]],
    races: Mapping[str, Sequence[Sequence[int]]],
    out: Path,
) -> None:
    """The domain is this library's own, so that one session can have those of several models."""
    digest = hashlib.sha256(repr(races).encode())
    for path in sorted(path for _, each in parts for path in each.folder.glob("*.[ob]*")):
        with path.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    digest.update("".join(each.tables for _, each in parts).encode())
    domain, model = f"tunery.{digest.hexdigest()[:12]}", _read(file)
    library.link(out / KERNELS_FILE, domain, [compiled for _, compiled in parts], races)
    own = [part for part, _ in parts]
    save(assembled(Graph(model), own, domain) if parts else model, out / MODEL_FILE)


class _Result:
    """The written model, as the check sees a library."""

    def __init__(self, session: Any, names: Sequence[str], switches: list[Sizes]) -> None:
        self._session, self._names, self._switches = session, names, switches

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self._session.run(None, dict(zip(self._names, inputs, strict=True))))

    def branches(self) -> set[str]:
        return set()

    def switches(self) -> list[Sizes]:
        return self._switches


def _drawing_alike(model: Any, out: Path) -> Any:
    """Gives the source and the written model the same draws. Returns the latter if it has any."""
    ours = _read(SourceFile(out / MODEL_FILE, "onnx"))
    return ours if with_fixed_draws(model) | with_fixed_draws(ours) else None


def check(
    file: SourceFile,
    out: Path,
    examples: Sequence[Path],
    max_error: float | None,
    switches: list[Sizes],
    threads: int,
) -> Comparison:
    """With `max_error`, its library has been checked already, so only the bound is."""
    ours = _drawing_alike(model := _read(file), out)
    source = OnnxSource(model, file.dims, None if ours or not file.is_local else file.path)
    names = [each.name for each in source.signature(usual_sizes(source.ranges()))]
    session = session_of(ours or out / MODEL_FILE, out / KERNELS_FILE, threads, exact=True)
    del model, ours
    reference, result = Reference(source, threads), _Result(session, names, switches)
    found = Comparison(outcome=Outcome.AGREES, source=source.runner_name)
    found.inputs = "the inputs that were given" if examples else "random inputs"
    if max_error:
        pairs = (
            (result.run(x), reference.run(x).values()) for _, x in reference.examples(examples)
        )
        worst = max(error for pair in pairs for error in map(relative_error, *pair))
        fault = None if worst <= max_error else f"its error is {worst:.3g}, past the bound"
    else:
        fault = (steps := Check(reference, examples)).fault_of(result)  # type: ignore[arg-type]
        fault = fault and steps.at_last_sizes(fault)
        found.outputs = [OutputReport.of(*each) for each in steps.outputs.items()]
    return found.model_copy(update={"outcome": Outcome.FAILED, "reason": fault}) if fault else found


def timed(file: SourceFile, out: Path, inputs: Sequence[Path], threads: int) -> list[SizeReport]:
    """The written model beside the source, with the same draws, since those may decide sizes."""
    graph, ranges = Graph(model := _read(file)), ranges_in(file.dims)
    feeds, marks = _loaded(inputs, list(graph.inputs)), {n: -at for at, n in enumerate(ranges, 2)}
    shapes = input_shapes(model.graph, file.dims, marks)
    ours = _drawing_alike(model, out)
    source = session_of(model if ours or not file.is_local else file.path, None, threads)
    del graph, model
    reports = []
    ours = session_of(ours or out / MODEL_FILE, out / KERNELS_FILE, threads)
    for feed, (theirs, own) in zip(feeds, _times(source, ours, feeds), strict=True):
        given = {
            m: n for x, shape in shapes.items() for m, n in zip(shape, feed[x].shape, strict=True)
        }
        sizes = {name: given[mark] for name, mark in marks.items()}
        times = {"latency_s": own, "source_latency_s": theirs}
        reports.append(SizeReport(sizes=sizes, outcome=Outcome.AGREES, **times))
    return reports
