"""Cuts a model into the parts that Tunery can compile. The rest stays with ONNX Runtime.

The importer says which nodes it refuses, and runs of the source say which shapes cross the edges.
Those may be wrong about other inputs, so a compiled part tests its shapes on each call.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunery.compiler.check.agreement import Array
from tunery.compiler.dimensions import MAX_SIZE, Dims, Range, parsed, ranges_in
from tunery.compiler.onnx.importer import is_supported, title_of
from tunery.compiler.onnx.loading import input_shapes, module_of
from tunery.compiler.onnx.tensors import DTYPES
from tunery.custom_ops.graphs import Graph, save
from tunery.custom_ops.parts import Part, Partition
from tunery.custom_ops.sessions import Feed, session_of, with_fixed_draws

MOST_ROUNDS, MOST_PARTS = 12, 8
# A part with less of the source's time than this could not make the model noticeably faster.
LEAST_SHARE = 0.02
# A size that the data decides may be this many times smaller or larger than any that was seen.
HEADROOM, LEAST_HIGH = 4, 4096
_PRODUCTS = "MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU", "RNN"
_CALLING_TVM = "TopK", "Unique", "NonMaxSuppression"
LIGHT = "they take too little of the time to repay a crossing"

Values = Sequence[Mapping[str, Any]]  # for each run of the source, some tensors by their names


def partition(
    model: onnx.ModelProto,
    dims: Dims,
    feeds: Sequence[Feed],
    folder: Path,
    time_of: Callable[[Path, Sequence[Feed]], float],
) -> Partition:
    """`feeds` are inputs of the model. `time_of` gives ONNX Runtime's time for a file."""
    cutter, parts = _Cutter(Graph(model), dims, feeds), list[Part]()
    found = cutter.importable()
    is_whole = len(found) == 1 and not cutter.staying
    whole_s = 0 if is_whole or not found else time_of(save(model, folder / "source.onnx"), feeds)
    for number, (members, own, own_dims, values) in enumerate(found):
        (home := folder / f"part{number}").mkdir()
        file, inputs = save(own, home / "model.onnx"), [each.name for each in own.graph.input]
        given = [{name: each[name] for name in inputs} for each in values]
        share = 1 if is_whole else min(1, time_of(file, given) / whole_s)
        nodes, outputs = sorted(cutter.with_sizes(members)), list(own.graph.output)
        declared = (cutter.graph.inputs.get(name) for name in inputs)
        is_fixed = not own_dims and None not in declared
        fields = nodes, inputs, outputs, own_dims, file, _saved(given, home), share, is_fixed
        parts.append(Part(number, *fields))
    parts.sort(key=lambda each: -each.share)
    kept = [each for each in parts[:MOST_PARTS] if each.share >= LEAST_SHARE]
    for each in parts[len(kept) :]:
        cutter.staying |= dict.fromkeys(cutter.computing.intersection(each.nodes), LIGHT)
    operators = {place: cutter.graph.nodes[place].op_type for place in sorted(cutter.computing)}
    kept = [each._replace(number=number) for number, each in enumerate(kept)]
    shown = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in feeds[0].items()}
    return Partition(kept, cutter.staying, operators, _saved(feeds, folder), shown)


def _saved(feeds: Sequence[Feed], folder: Path) -> list[Path]:
    """By place, since a tensor's name may be one of savez's own."""
    for number, feed in enumerate(feeds):
        np.savez(folder / f"inputs{number}.npz", *feed.values())
    return [folder / f"inputs{number}.npz" for number in range(len(feeds))]


class _Cutter:
    def __init__(self, graph: Graph, dims: Dims, feeds: Sequence[Feed]) -> None:
        self.graph, self._dims, self._feeds = graph, dims, feeds
        self.staying: dict[int, str] = {}
        self._values: list[dict[str, Any]] = list(map(dict, feeds))
        self._imported: set[frozenset[int]] = set()
        self._used = graph.needed_for(graph.outputs, range(len(graph.nodes)))
        for place, node in ((place, graph.nodes[place]) for place in self._used):
            if any(each.HasField("g") for each in node.attribute):
                self.staying[place] = "control flow is left as it is"
            elif not is_supported(node, graph.model) or node.op_type in _CALLING_TVM:
                self.staying[place] = "Tunery has no kernel for them"
        self._sizes = self._of_sizes()

    @property
    def computing(self) -> set[int]:
        return self._used - self._sizes

    def _of_sizes(self) -> set[int]:
        """The nodes that compute only from shapes and constants. Each part gets its own copies."""
        found, names = set(), set(self.graph.weights)
        for place in sorted(self._used - self.staying.keys()):
            node = self.graph.nodes[place]
            if node.op_type in ("Shape", "Size") or names.issuperset(self.graph.reads[place]):
                found.add(place)
                names.update(node.output)
        return found

    def with_sizes(self, members: Collection[int]) -> set[int]:
        read = (name for place in members for name in self.graph.reads[place])
        return {*members, *self.graph.needed_for(read, self._sizes)}

    def _groups(self) -> Iterator[list[int]]:
        """Connected nodes, between which no path leads through a node that stays."""
        graph, levels, leaders = self.graph, dict[int, int](), dict[int, int]()
        free = self.computing - self.staying.keys()

        def leader_of(place: int) -> int:
            while leaders[place] != place:
                leaders[place] = place = leaders[leaders[place]]
            return place

        # For a node of sizes, the nodes whose results' shapes it reads.
        sources: dict[int, set[int]] = {}
        for place in sorted(self._used):
            makers = (graph.makers[x] for x in graph.reads[place] if x in graph.makers)
            earlier = {each for maker in makers for each in sources.get(maker, [maker])}
            if place in self._sizes:
                sources[place] = earlier
                continue
            crossings = (levels[each] + ((each in free) != (place in free)) for each in earlier)
            levels[place], leaders[place] = max([place not in free, *crossings]), place
            for each in earlier & free if place in free else ():
                if levels[each] == levels[place]:
                    leaders[leader_of(each)] = leader_of(place)
        groups = defaultdict(list)
        for place in sorted(free):
            groups[leader_of(place) if self.staying else 0].append(place)
        for members in groups.values():
            kinds = {graph.nodes[place].op_type for place in members}
            if not self.staying or any(word in kind for word in _PRODUCTS for kind in kinds):
                yield members

    def _edges(self, members: Sequence[int]) -> tuple[list[str], list[str]]:
        """A group's inputs and outputs."""
        graph, own = self.graph, self.with_sizes(members)
        made = {name for place in own for name in graph.nodes[place].output}
        read = (name for place in sorted(own) for name in graph.reads[place])
        inputs = [x for x in dict.fromkeys(read) if x not in made and x not in graph.weights]
        others = self.with_sizes(self.computing - set(members))
        others |= graph.needed_for(graph.outputs, self._sizes)
        wanted = {*graph.outputs, *(name for place in others for name in graph.reads[place])}
        return inputs, [x for place in members for x in graph.nodes[place].output if x in wanted]

    def importable(self) -> list[tuple[list[int], onnx.ModelProto, dict[str, int | str], Values]]:
        """Each group's nodes, model, dimensions and edges' values. Refused nodes now stay."""
        for _ in range(MOST_ROUNDS):
            groups, refused, found = list(self._groups()), dict[int, str](), []
            edges = list(map(self._edges, groups))
            values = self._values_of({x for each in edges for names in each for x in names})
            for members, (inputs, outputs) in zip(groups, edges, strict=True):
                if not (causes := self._at_edges(members, [*inputs, *outputs], values)):
                    model, dims = self._model_of(members, inputs, outputs, values)
                    if not (causes := self._refusals(members, model, dims)):
                        found.append((members, model, dims, values))
                refused |= causes
            if not refused:
                break
            self.staying |= refused
            self._sizes = self._of_sizes()
        else:
            found = []
        rest = self.computing.difference(self.staying, *(members for members, *_ in found))
        self.staying |= dict.fromkeys(rest, LIGHT)
        return found

    def _values_of(self, names: Collection[str]) -> Values:
        """The runs draw alike each time, so that values from several runs go together."""
        graph = self.graph
        if wanted := sorted(set(names) - self._values[0].keys()):
            nodes = [graph.nodes[at] for at in sorted(graph.needed_for(wanted, self._used))]
            outputs = (onnx.ValueInfoProto(name=name) for name in wanted)
            with_fixed_draws(model := graph.model_of(nodes, graph.inputs.values(), outputs))
            session = session_of(model, optimises=False)
            for feed, values in zip(self._feeds, self._values, strict=True):
                values.update(zip(wanted, session.run(wanted, feed), strict=True))
        return self._values

    def _at_edges(self, members: Sequence[int], names: Sequence[str], values: Values) -> Any:
        """The nodes that would take or give what a custom operator cannot."""

        def is_plain(name: str) -> bool:
            seen = [each[name] for each in values]
            are_arrays = all(isinstance(x, np.ndarray) and x.dtype.name in DTYPES for x in seen)
            return are_arrays and len({x.ndim for x in seen}) == 1

        odd, graph = {name for name in names if not is_plain(name)}, self.graph
        return {
            place: "they take or give something other than a tensor of numbers of one rank"
            for place in self.with_sizes(members)
            if odd.intersection([*graph.reads[place], *graph.nodes[place].output])
        }

    def _refusals(self, members: Sequence[int], model: Any, dims: Dims) -> dict[int, str]:
        if (key := frozenset(members)) in self._imported:
            return {}
        try:
            module_of(model, dims, only_ranges=True)
        except Exception as error:  # TVM refuses with errors of many types
            causes, nodes = getattr(error, "causes", {}), self.graph.nodes
            titles = {place: title_of(nodes[place]) for place in self.with_sizes(members)}
            own = {place: causes[title] for place, title in titles.items() if title in causes}
            return own or dict.fromkeys(members, " ".join(str(error).split())[:300])
        self._imported.add(key)
        return {}

    def _model_of(
        self, members: Sequence[int], inputs: list[str], outputs: list[str], values: Values
    ) -> tuple[onnx.ModelProto, dict[str, int | str]]:
        graph, dims, names = self.graph, dict[str, int | str](), dict[tuple[int, ...], str]()
        source, marks = graph.model.graph, ranges_in(self._dims)
        lows, highs = (
            input_shapes(source, self._dims, {name: each[end] for name, each in marks.items()})
            for end in (0, 1)
        )
        meanings: dict[str, str] = {}
        for name, value in graph.inputs.items():
            for axis, extent in enumerate(value.type.tensor_type.shape.dim):
                if extent.dim_value <= 0:
                    own, span = (
                        extent.dim_param or f"{name}:{axis}",
                        (lows[name][axis], highs[name][axis]),
                    )
                    meanings[own] = str(marks.get(own, Range(*span)))
                    names.setdefault(tuple(x[name].shape[axis] for x in values), own)

        def described(name: str) -> Any:
            """An extent is a dimension that it has always equalled, or else one of its own."""
            if name in graph.inputs:
                return graph.inputs[name]
            shape: list[int | str] = []
            for seen in zip(*(each[name].shape for each in values), strict=True):
                if len(set(seen)) > 1 and seen not in names:
                    names[seen] = f"extent_{len(names)}"
                    meanings[names[seen]] = str(_range_around(seen))
                shape.append(names[seen] if len(set(seen)) > 1 else seen[0])
            return helper.make_tensor_value_info(name, _type_of(values[0][name]), shape)

        nodes = [graph.nodes[place] for place in sorted(self.with_sizes(members))]
        results = (
            helper.make_tensor_value_info(x, _type_of(values[0][x]), [None] * values[0][x].ndim)
            for x in outputs
        )
        model = graph.model_of(nodes, list(map(described, inputs)), results)
        present = {
            extent.dim_param or f"{each.name}:{axis}"
            for each in model.graph.input
            for axis, extent in enumerate(each.type.tensor_type.shape.dim)
        } & meanings.keys()
        for name in (each for each in meanings if each in present):
            # A sum stays one if the part has its terms, and otherwise becomes a range.
            meaning = parsed(self._dims.get(name, meanings[name]))
            terms = getattr(meaning, "names", [x.strip() for x in name.split("+")])
            is_sum = terms != [name] and all(x in present or x.isdecimal() for x in terms)
            if not is_sum or name in self._dims:
                dims[name] = self._dims[name] if is_sum else _written(meanings[name])
        return model, dims


def _written(text: str) -> int | str:
    return meaning if isinstance(meaning := parsed(text), int) else text


def _type_of(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _range_around(seen: Sequence[int]) -> Range:
    """The user's examples come first among the runs, so the first size is a typical one."""
    low, high = -(-min(seen) // HEADROOM), min(max(HEADROOM * max(seen), LEAST_HIGH), MAX_SIZE)
    return Range(low, high, (max(seen[0], 1),))
