"""One part of a graph, which is built when it is first called and again when it must be."""

import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import relax

from tunery.compiler.build.build_model import Plan
from tunery.compiler.check.sizes import sizes_to_check
from tunery.compiler.dimensions import Range, Sizes, label_of
from tunery.compiler.runtime.run_model import Model, flattened
from tunery.core.errors import TuneryError, summary_of
from tunery.pytorch.check import fault_of, resized
from tunery.pytorch.importer import Importer, value_of
from tunery.pytorch.jobs import Tuner
from tunery.pytorch.sizes import Variables

# With freezing, each holds a copy of the weights.
MOST_BUILDS = 16


class Build(NamedTuple):
    model: Model
    variables: Variables
    ranges: dict[str, Range]
    versions: list[tuple[int, int]]  # of the frozen weights
    weights: list[Any]  # kept, so that no other tensor can take their addresses


class Part(torch.nn.Module):  # type: ignore[misc]
    """It is called with a list of the values of `symbols`, and then the graph's own arguments."""

    def __init__(
        self,
        graph: GraphModule,
        symbols: Sequence[Any],
        frozen: Collection[int],
        shape_env: Any,
        tuner: Tuner,
    ) -> None:
        super().__init__()
        self.graph, self._shape_env, self._tuner = graph, shape_env, tuner
        self._inputs = graph.graph.find_nodes(op="placeholder")
        self._nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
        results = graph.graph.output_node().args[0]
        self._has_one_result = isinstance(results, torch.fx.Node)
        self._outputs = [results] if self._has_one_result else list(results)
        self._orders = [_order_of(value_of(node)) for node in self._outputs]
        values = torch.utils._pytree.tree_leaves(list(map(value_of, self._inputs + self._nodes)))
        used = free_symbols([x for x in values if isinstance(x, torch.Tensor | torch.SymInt)])
        self._symbols = {symbol: at for at, symbol in enumerate(symbols) if symbol in used}
        tensors = (at for at, x in enumerate(self._inputs) if torch.is_tensor(value_of(x)))
        self._frozen, self._data = sorted(frozen), [at for at in tensors if at not in frozen]
        self._builds: list[Build] = []
        self._count, self._is_left = 0, False
        self._lock = threading.Lock()  # two threads must not both build

    def forward(self, values: Sequence[int], *arguments: Any) -> Any:
        by_symbol = {symbol: values[at] for symbol, at in self._symbols.items()}
        with self._lock:
            found = None if self._is_left else self._build_for(by_symbol, arguments)
        if found is None:
            return self.graph(*arguments)
        try:
            results = self._run(*found, arguments)
        except Exception:  # as for an index out of range, which PyTorch refuses in its own way
            return self.graph(*arguments)
        results = list(map(_laid_out, results, self._orders))
        return results[0] if self._has_one_result else results

    def _run(self, model: Model, sizes: Sizes, arguments: Sequence[Any]) -> list[Any]:
        carriers = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes.values()]
        tensors = [*map(_shared, carriers), *(_shared(arguments[at]) for at in self._data)]
        results = model.engines.run(lambda machine: machine[model.entry](*tensors))
        return [torch.from_dlpack(each) for each in flattened(results)]

    def _build_for(
        self, values: Mapping[Any, int], arguments: Sequence[Any]
    ) -> tuple[Model, Sizes] | None:
        weights = [arguments[at] for at in self._frozen]
        versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
        for build in reversed(self._builds):
            sizes = build.variables.sizes_in(values) if build.versions == versions else None
            if sizes is not None and all(
                low <= sizes[name] <= high for name, (low, high, _) in build.ranges.items()
            ):
                return build.model, sizes
        variables = Variables(values)
        self.graph(*arguments)  # an error of the caller's is raised here, and is not the build's
        try:
            model, ranges = self._build(variables, arguments)
        except Exception as error:
            self._is_left, self._builds = True, []
            message = f"Tunery leaves a part of a graph to PyTorch: {summary_of(error)}"
            warnings.warn(message, stacklevel=2)
            return None
        self._builds.append(
            Build(model, variables, ranges, versions, [w.detach() for w in weights])
        )
        return model, variables.first

    def _build(
        self, variables: Variables, arguments: Sequence[Any]
    ) -> tuple[Model, dict[str, Range]]:
        if self._count == MOST_BUILDS:
            raise TuneryError(
                f"its weights or sizes keep changing, and it has been built {MOST_BUILDS} times"
            )
        self._count += 1
        frozen = {self._inputs[at]: arguments[at].contiguous() for at in self._frozen}
        module = Importer(variables).module(self._inputs, self._nodes, self._outputs, frozen)
        # A decoder's layers all work out the same mask.
        module = relax.transform.EliminateCommonSubexpr()(module)
        made = (value_of(x) for x in self._nodes if not getattr(x.target, "is_view", False))
        ranges = variables.ranges(list(filter(torch.is_tensor, made)), self._shape_env)

        def check(model: Model, plan: Plan) -> str | None:
            others = sizes_to_check(ranges, plan.applied.switches)
            for sizes in [variables.first, *(x for x in others if x != variables.first)]:
                fault = self._fault_at(model, variables, sizes, arguments)
                if fault:
                    return f"at {label_of(sizes)}, {fault}" if sizes else fault
            return None

        return self._tuner.built_and_checked(module, ranges, check), ranges

    def _fault_at(
        self, model: Model, variables: Variables, sizes: Sizes, arguments: Sequence[Any]
    ) -> str | None:
        if sizes != variables.first:
            if not variables.meet_guards(sizes, self._shape_env):
                return None
            fakes = map(value_of, self._inputs)
            arguments = [resized(*x, variables, sizes) for x in zip(arguments, fakes, strict=True)]
        return fault_of(self.graph, arguments, lambda: self._run(model, sizes, arguments))


def _order_of(fake: Any) -> list[int] | None:
    """The axes from the outermost in memory, unless that is their own order."""
    return None if fake.is_contiguous() else list(fake.dim_order())


def _laid_out(tensor: Any, order: Sequence[int] | None) -> Any:
    """With eager's strides, on which the views that follow rely."""
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _shared(tensor: Any) -> Any:
    """The tensor's own memory, unless it is not contiguous."""
    if not tensor.is_contiguous() or tensor.data_ptr() % tensor.element_size():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tvm_ffi.from_dlpack(tensor.detach())
