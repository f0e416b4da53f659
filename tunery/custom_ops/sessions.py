"""Running models in ONNX Runtime, as the source and as users will run the result."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunery.compiler.check.agreement import Array
from tunery.compiler.check.onnx_source import nodes_in, open_session
from tunery.compiler.precision.layers import attributes_of
from tunery.custom_ops.graphs import save

Feed = dict[str, Array]
DRAWS = 10_007  # a prime, so that no axis repeats them


def session_of(
    model: onnx.ModelProto | Path, library: Path | None = None, threads: int = 0, **settings: bool
) -> Any:
    if isinstance(model, Path):
        return open_session(str(model), threads, library=library, **settings)
    with tempfile.TemporaryDirectory() as folder:
        return session_of(save(model, Path(folder, "model.onnx")), library, threads, **settings)


def with_fixed_draws(model: onnx.ModelProto) -> bool:
    """Make each random operator read one table, so that two models draw alike. Says if any did."""
    graphs = [model.graph]
    graphs += [x.g for node in nodes_in(model.graph) for x in node.attribute if x.HasField("g")]
    has_draws = False
    for graph in graphs:
        for place, node in reversed(list(enumerate(graph.node))):
            if node.op_type.startswith(("RandomNormal", "RandomUniform")) and not node.domain:
                steps, has_draws = _from_a_table(node), True
                del graph.node[place]
                for step in reversed(steps):
                    graph.node.insert(place, step)
    return has_draws


def _from_a_table(node: Any) -> Sequence[Any]:
    given = attributes_of(node)
    [result], random, steps = node.output, np.random.default_rng(0), list[Any]()

    def step(operator: str, *inputs: str, **attributes: Any) -> str:
        steps.append(helper.make_node(operator, inputs, [f"{result}/{len(steps)}"], **attributes))
        return str(steps[-1].output[0])

    def constant(value: Any) -> str:
        return step("Constant", value=numpy_helper.from_array(np.asarray(value)))

    if "Normal" in node.op_type:
        table = random.normal(given.get("mean", 0), given.get("scale", 1), DRAWS)
    else:
        table = random.uniform(given.get("low", 0), given.get("high", 1), DRAWS)
    shape = step("Shape", node.input[0]) if node.input else constant(np.array(given["shape"], "i8"))
    places = step("Range", constant(0), step("ReduceProd", shape, keepdims=0), constant(1))
    kind = helper.tensor_dtype_to_np_dtype(given.get("dtype", onnx.TensorProto.FLOAT))
    draws = step("Gather", constant(table.astype(kind)), step("Mod", places, constant(DRAWS)))
    step("Reshape", draws, shape)
    steps[-1].output[0] = result
    return steps
