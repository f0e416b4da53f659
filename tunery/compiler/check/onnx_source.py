"""An ONNX file as the source of a comparison. ONNX Runtime runs it."""

import copy
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..dimensions import Dims, Range, Sizes, ranges_in, usual_sizes
from ..onnx.files import read_model
from ..onnx.loading import input_shapes, module_of
from ..precision.layers import inputs_of
from .agreement import Array
from .inputs import Input
from .source import SMALLEST_WEIGHT, Runner, Source, Timed, UncheckableError, perturbed, with_origin

_FLOATS = {
    onnx.TensorProto.BFLOAT16: "bfloat16",
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}
# Their results hold values of their first input, and no others.
_REARRANGING = frozenset(
    (
        "Cast",
        "Expand",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    )
)
_GATHERING, _AXES = ("Gather", "GatherElements", "GatherBlockQuantized"), ("axis", "gather_axis")
_SHAPE_OPERATORS = "Shape", "Size"
# The operators whose results grow with the values of their inputs, from this place on.
_SIZING = dict.fromkeys(("ConstantOfShape", "Range", "BlackmanWindow"), 0)
_SIZING |= dict.fromkeys(("HammingWindow", "HannWindow", "MelWeightMatrix"), 0)
_SIZING |= dict.fromkeys(("Expand", "OneHot", "Pad", "Resize", "Tile", "Upsample"), 1)
_SIZING |= dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), 1)
_QUANTISING = re.compile("QuantizeLinear|QLinear|QGemm")
_SHORTCUT_WEIGHTS = onnx.TensorProto.INT8, onnx.TensorProto.INT4, onnx.TensorProto.UINT4
_FATAL_ONLY = 4


def imported(model: onnx.ModelProto | Path, dims: Dims, path: Path | None = None) -> Any:
    """A Relax module that remembers its source. `path` is the file that a ModelProto is from."""
    if isinstance(model, Path):
        model, path = read_model(model), model
    source = OnnxSource(model, dims, path)
    return with_origin(module_of(model, dims), lambda: source, digest_of(model))


def digest_of(model: onnx.ModelProto) -> str:
    graph, digest = model.graph, hashlib.sha256()
    weights = *graph.initializer, *graph.sparse_initializer
    # Part by part, since protobuf cannot write a model of over 2 GiB.
    for part in (*model.opset_import, *model.functions, *graph.input, *graph.node, *weights):
        digest.update(part.SerializeToString())
    return digest.hexdigest()


class OnnxSource(Source):
    def __init__(self, model: onnx.ModelProto, dims: Dims, path: Path | None = None) -> None:
        """With `path`, the file that `model` is from, it holds no copy of the weights."""
        self._dims, self._path, self._held = dims, path, None if path else model
        self._graph = _without_weights(model.graph) if path else model.graph

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        return self.signature(usual_sizes(self.ranges()))

    @property
    def runner_name(self) -> str:
        return f"ONNX Runtime {_onnxruntime().__version__}"

    def _model(self) -> onnx.ModelProto:
        """A copy, which the caller may change."""
        return read_model(self._path) if self._path else copy.deepcopy(self._held)

    def ranges(self) -> dict[str, Range]:
        return ranges_in(self._dims)

    def signature(self, sizes: Sizes) -> list[Input]:
        kinds = {value.name: value.type.tensor_type.elem_type for value in self._graph.input}
        return [
            Input(name, tuple(shape), helper.tensor_dtype_to_np_dtype(kinds[name]).name)
            for name, shape in input_shapes(self._graph, self._dims, sizes).items()
        ]

    def needs_full_masks(self) -> bool:
        return any(node.op_type == "GroupQueryAttention" for node in nodes_in(self._graph))

    def index_limits(self) -> dict[str, int]:
        origins = {spec.name: spec.name for spec in self._inputs}
        shapes = {spec.name: spec.shape for spec in self._inputs}
        shapes |= {tensor.name: tensor.dims for tensor in self._graph.initializer}
        limits: dict[str, int] = {}
        for node in nodes_in(self._graph):
            if node.op_type == "EmbedLayerNormalization" and node.input[0] in origins:
                limits[origins[node.input[0]]] = shapes.get(node.input[2], [2])[0]
            elif node.op_type == "DequantizeLinear" and node.input[0] in shapes:
                shapes[node.output[0]] = shapes[node.input[0]]
            elif node.op_type in _REARRANGING and node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
            elif node.op_type in _GATHERING and node.input[1] in origins:
                axis = next((each.i for each in node.attribute if each.name in _AXES), 0)
                length = shapes[node.input[0]][axis] if node.input[0] in shapes else 2
                origin = origins[node.input[1]]
                limits[origin] = min(length, limits.get(origin, length))
        return limits

    def sizing_inputs(self) -> set[str]:
        names: set[str] = set()
        for node in reversed(list(nodes_in(self._graph))):
            if node.op_type not in _SHAPE_OPERATORS and not names.isdisjoint(node.output):
                names.update(inputs_of(node))
            names.update(filter(None, node.input[_SIZING.get(node.op_type, len(node.input)) :]))
        return names & {spec.name for spec in self._inputs}

    def output_names(self, count: int) -> list[str]:
        return [value.name for value in self._graph.output]

    def float_dtypes(self) -> set[str]:
        kinds = {value.type.tensor_type.elem_type for value in self._graph.input}
        kinds |= {tensor.data_type for tensor in self._graph.initializer}
        for attribute in (each for node in self._graph.node for each in node.attribute):
            kinds.add(attribute.i if attribute.name == "to" else attribute.t.data_type)
        return {_FLOATS[kind] for kind in kinds & _FLOATS.keys()}

    def operators(self) -> list[str]:
        nodes = (self._graph.node[place] for place in self._computing())
        return [f"{node.op_type} {node.name or node.output[0]!r}" for node in nodes]

    def up_to(self, count: int) -> "OnnxSource":
        nodes, places = self._graph.node, self._computing()[:count]
        end = places[-1] + 1
        wanted = {name for node in nodes[end:] for name in inputs_of(node)}
        wanted |= {value.name for value in self._graph.output}
        outputs = [
            name for place in places for name in nodes[place].output if name and name in wanted
        ]
        part = self._model()
        del part.graph.node[end:], part.graph.output[:]
        part.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in outputs or nodes[end - 1].output[:1]
        )
        return OnnxSource(part, self._dims)

    def as_relax(self) -> Any:
        return imported(self._path or self._held, self._dims)

    def reference(self, threads: int, random: np.random.Generator | None = None) -> Runner:
        """Without the shortcuts that ONNX Runtime takes for speed.

        An `accuracy_level` lets it round a product's operands, and on a CPU that lacks VNNI its
        sums over int8 weights saturate in 16 bits. A perturbed run does round where the file
        allows that, so that the library may too.
        """
        model = self._model() if random or _accuracy_levels(self._graph) else None
        if model and random:
            self._perturb_weights(model, random)
        for level in _accuracy_levels(model.graph) if model and not random else ():
            level.i = 0
        return self._runner(model, threads, sums_exactly=True)

    def allows_rounding(self) -> bool:
        return bool(_accuracy_levels(self._graph))

    def second_reference(self) -> Runner | None:
        """The onnx package's own evaluator, which knows only the standard's operators."""
        if any(node.domain not in ("", "ai.onnx") for node in nodes_in(self._graph)):
            return None

        def run(inputs: Sequence[Array]) -> list[Array]:
            from onnx.reference import ReferenceEvaluator

            named = {spec.name: array for spec, array in zip(self._inputs, inputs, strict=True)}
            return list(ReferenceEvaluator(self._model()).run(None, named))

        return run

    def timed(self, threads: int) -> Timed | None:
        has_levels = any(each.data_type in _SHORTCUT_WEIGHTS for each in self._graph.initializer)
        if not (has_levels or _accuracy_levels(self._graph)):
            return None
        run = self._runner(None, threads)
        return lambda inputs: lambda: run(inputs)

    def _runner(
        self, changed: onnx.ModelProto | None, threads: int, sums_exactly: bool = False
    ) -> Runner:
        # Only from its path can a model of over 2 GiB be loaded.
        held = changed or self._held
        model = held.SerializeToString() if held else str(self._path)
        session = open_session(model, threads, exact=sums_exactly)
        names = [spec.name for spec in self._inputs]

        shrinking, largest = _onnxruntime().RunOptions(), 0
        shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

        def run(inputs: Sequence[Array]) -> list[Array]:
            """A first run on larger inputs gives its memory back. A timing's runs are not first."""
            nonlocal largest
            size = sum(each.size for each in inputs)
            how, largest = shrinking if size > largest else None, max(size, largest)
            return list(session.run(None, dict(zip(names, inputs, strict=True)), how))

        return run

    def _perturb_weights(self, model: onnx.ModelProto, random: np.random.Generator) -> None:
        """And scales, so that a value at a tie between two levels may go either way."""
        precision, nodes = self.precision(), nodes_in(model.graph)
        scales = {name for each in nodes if _QUANTISING.match(each.op_type) for name in each.input}
        for tensor in model.graph.initializer:
            is_moved = np.prod(tensor.dims) >= SMALLEST_WEIGHT or tensor.name in scales
            if tensor.data_type in _FLOATS and is_moved:
                moved = perturbed(numpy_helper.to_array(tensor), precision, random)
                tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))

    def _computing(self) -> list[int]:
        """The places of the nodes that use the inputs' values, and not only their shapes."""
        varying, places = {spec.name for spec in self._inputs}, []
        for place, node in enumerate(self._graph.node):
            if node.op_type not in _SHAPE_OPERATORS and not varying.isdisjoint(inputs_of(node)):
                varying.update(filter(None, node.output))
                places.append(place)
        return places


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute for inner in nodes_in(attribute.g))


def open_session(
    model: str | bytes,
    threads: int,
    exact: bool = False,
    library: Path | None = None,
    optimises: bool = True,
    spins: bool = True,
) -> Any:
    """If `exact`, it takes none of the shortcuts that `OnnxSource.reference` names.

    If it `spins`, its threads stay busy for a while after a run, as they do for a user.
    """
    onnxruntime = _onnxruntime()
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not spins:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if library:
        options.register_custom_ops_library(str(library))
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _onnxruntime() -> Any:
    # Its telemetry starts a thread on import, which hangs a forked process when that exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise UncheckableError("that takes the package onnxruntime, so install it") from None
    return onnxruntime


def _without_weights(graph: onnx.GraphProto) -> onnx.GraphProto:
    """A new message, since protobuf frees none of a field that is cleared."""
    weights = [
        onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
        for each in graph.initializer
    ]
    return onnx.GraphProto(
        node=graph.node, input=graph.input, output=graph.output, initializer=weights
    )


def _accuracy_levels(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    attributes = (each for node in nodes_in(graph) for each in node.attribute)
    return [each for each in attributes if each.name == "accuracy_level" and each.i > 1]
