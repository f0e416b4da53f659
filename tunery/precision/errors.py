"""The error of any mix of precisions, from one session of ONNX Runtime.

Loading a model takes far longer than running it. So each group becomes a chain of `If`s with a
branch for each precision, and an extra input picks the branches.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from onnx import TensorProto, helper

from tunery.compiler.check.bound import relative_error
from tunery.compiler.check.onnx_source import open_session
from tunery.compiler.precision.forms import FLOAT32, Nodes, write
from tunery.compiler.precision.rewrite import Replacement, replaced
from tunery.precision.calibration import Example, Site

SWITCHES = "tunery/switches"
# An error of this size says as much as an infinite one, and sums of it stay in order.
TOTAL_LOSS = 10.0

Option = tuple[int, str]  # a site's place, and a precision
Mix = Mapping[int, str]  # the sites that it lacks are in float32


class Errors:
    def __init__(
        self,
        model: onnx.ModelProto,
        sites: Sequence[Site],
        options: Sequence[Option],
        examples: Sequence[Example],
        threads: int,
    ) -> None:
        self._options, self._examples = options, examples
        places = dict.fromkeys(place for place, _ in options)
        with ThreadPoolExecutor(threads) as pool:
            model = replaced(model, list(pool.map(lambda at: self._switch(at, sites[at]), places)))
        model.graph.input.append(helper.make_tensor_value_info(SWITCHES, TensorProto.BOOL, [None]))
        self._session = open_session(model.SerializeToString(), threads, exact=True, spins=False)
        self._expected: dict[int, list[np.ndarray]] = {}
        self.run_s = 0.0  # what the last error took

    def of(self, mix: Mix, example: int) -> float:
        """That of the worst output."""
        if example not in self._expected:
            self._expected[example] = self._run({}, example)
        start = time.monotonic()
        error = max(map(relative_error, self._run(mix, example), self._expected[example]))
        self.run_s = time.monotonic() - start
        return min(error, TOTAL_LOSS)

    def _run(self, mix: Mix, example: int) -> list[np.ndarray]:
        switches = np.array([mix.get(place) == precision for place, precision in self._options])
        return list(self._session.run(None, {**self._examples[example], SWITCHES: switches}))

    def _switch(self, place: int, site: Site) -> Replacement:
        group = site.group
        count = len(group.layers) + bool(group.sums)
        constants: list[TensorProto] = []

        def graph(part: Nodes, outputs: Sequence[str]) -> onnx.GraphProto:
            """Each `If` copies its branches, so constants go to the outer graph.

            Those of integer products stay, or ONNX Runtime would let their sums saturate.
            """
            stay = any(node.op_type == "MatMulInteger" for node in part.nodes)
            constants.extend(() if stay else part.constants)
            values = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in outputs]
            return helper.make_graph(part.nodes, outputs[0], [], values, part.constants * stay)

        def branch(precision: str) -> onnx.GraphProto:
            part = Nodes(prefix := f"{group.names[0]}/{precision}")
            outputs = [f"{prefix}/output{number}" for number in range(len(group.layers))]
            for_sums = write(part, group, site.choice(precision), outputs)
            return graph(part, outputs + ([part.add("Identity", for_sums)] if group.sums else []))

        others = branch(FLOAT32)
        for number, (own, precision) in enumerate(self._options):
            if own == place:
                part = Nodes(f"{group.names[0]}/if {precision}")
                ways = {"then_branch": branch(precision), "else_branch": others}
                part.add("If", part.add("Gather", SWITCHES, number), gives=count, **ways)
                others = graph(part, part.nodes[-1].output)
        part.constants = constants
        part.nodes[-1].output[: len(group.layers)] = group.names
        return group, part, part.nodes[-1].output[-1]
