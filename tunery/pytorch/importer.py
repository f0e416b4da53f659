"""A graph of ATen operators as a Relax module.

TVM's converters do most of it. Those that are replaced here fail on sizes that vary, or give slow
kernels for a decoder.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node
from tvm import relax, te
from tvm.relax import op
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tunery.compiler.onnx.indexing import from_start
from tunery.compiler.tir.attributes import TRUSTS_INPUTS
from tunery.compiler.tir.nodes import are_equal, long
from tunery.pytorch.sizes import Variables

aten = torch.ops.aten
# These have a converter that does better than their decomposition would.
KEPT_WHOLE = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten.index_copy.default,
    aten.silu.default,
)
_ARITHMETIC = {"add": op.add, "sub": op.subtract, "mul": op.multiply, "div": op.divide}
_COMPARISONS = {"eq": op.equal, "ne": op.not_equal, "lt": op.less, "le": op.less_equal}
_COMPARISONS |= {"gt": op.greater, "ge": op.greater_equal}


def value_of(node: Any) -> Any:
    """The fake tensor or the symbol that stands for a node's result. A constant is its own."""
    return node.meta.get("val") if isinstance(node, Node) else node


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Importer(ExportedProgramImporter):  # type: ignore[misc]
    def __init__(self, variables: Variables) -> None:
        super().__init__()
        self._variables, self._frozen = variables, dict[Any, Any]()
        own: dict[str, Callable[[Node], Any]] = {
            "_scaled_dot_product_flash_attention_for_cpu.default": self._attention,
            "index_copy.default": self._index_copy,
            "embedding.default": lambda x: self._taken(self.env[x.args[0]], 0, self.env[x.args[1]]),
            "index_select.default": lambda node: self._taken(*self.retrieve_args(node)),
            "index.Tensor": self._indexed,
            "select.int": lambda node: op.squeeze(self._sliced(node, 1, 1), node.args[1]),
            "pow.Tensor_Scalar": self._power,
            "slice.Tensor": self._inbound_slice,
            "view.default": partial(self._to_shape, op.reshape),
            "expand.default": partial(self._to_shape, op.broadcast_to),
            "convert_element_type.default": lambda node: self._cast(node.args[0], node),
            "mm.default": lambda node: self._product(*node.args),
            "bmm.default": lambda node: self._product(*node.args),
            "addmm.default": self._product_and_bias,
        }
        for name, function in (_ARITHMETIC | _COMPARISONS).items():
            own[f"{name}.Tensor"] = own[f"{name}.Scalar"] = partial(self._binary, function)
        self.convert_map |= own

    def module(
        self,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        frozen: Mapping[Node, Any],
    ) -> Any:
        """Its first arguments are as long as the variables, which may be no tensor's extent."""
        self.block_builder = builder = relax.BlockBuilder()
        self.env, self._frozen, parameters, failure = {}, dict(frozen), [], None
        for name, variable in self._variables.in_tir.items():
            parameters.append(relax.Var(f"of_{name}", relax.TensorType([variable], "uint8")))
        for node in inputs:
            if isinstance(value := value_of(node), torch.Tensor):
                kind = relax.TensorType(self._shape(node), dtype_name(value.dtype))
                self.env[node] = relax.Var(node.name, kind)
                parameters.append(self.env[node])
            else:
                self.env[node] = self._variables.extent(value)
        with builder.function("main", parameters, {TRUSTS_INPUTS: True}):
            with builder.dataflow():
                try:
                    for node in nodes:
                        self.env[node] = self._converted(node)
                except Exception as error:  # a builder that is left unfinished prints a warning
                    failure, outputs = error, []
                results = builder.emit_output(relax.Tuple([self.env[each] for each in outputs]))
            builder.emit_func_output(results)
        if failure:
            raise failure
        constants = {
            node.name: self._convert_pytorch_tensor_to_tvm(w) for node, w in frozen.items()
        }
        return relax.transform.BindParams("main", constants)(builder.get())

    def _converted(self, node: Node) -> Any:
        """A converter's result must have the dtype and the shape that PyTorch gives."""
        if isinstance(value := value_of(node), torch.SymInt):
            return self._variables.extent(value)
        result = self.convert_map[node.target.__name__](node)
        if not isinstance(value, torch.Tensor):
            return result
        result = result if isinstance(result, relax.Var) else self._emit(result)
        shapes = zip(result.ty.shape, self._shape(node), strict=True)
        if str(result.ty.dtype) != dtype_name(value.dtype) or not all(
            are_equal(*x) for x in shapes
        ):
            raise ValueError(f"{node.target} gives {result.ty}")
        return result

    def _emit(self, value: Any) -> Any:
        return self.block_builder.emit(value)

    def _shape(self, node: Node) -> list[Any]:
        return list(map(self._variables.extent, value_of(node).shape))

    def _to_shape(self, function: Callable[..., Any], node: Node) -> Any:
        x, shape = self.env[node.args[0]], self._shape(node)
        is_same = x.ty.ndim == len(shape) and all(map(are_equal, x.ty.shape, shape))
        return x if is_same else function(x, shape)

    def _cast(self, operand: Any, to: Any) -> Any:
        """A tensor, a size or a number as a tensor of a dtype, or of another node's dtype."""
        dtype = dtype_name(getattr(value_of(to), "dtype", to))
        if not isinstance(operand, Node):
            return relax.const(operand, dtype)
        if isinstance(value_of(operand), torch.SymInt):
            start = self.env[operand]
            x = self._emit(op.squeeze(op.arange(start, start + 1, 1, "int64")))
        else:
            x = self.env[operand]
        return x if str(x.ty.dtype) == dtype else self._emit(op.astype(x, dtype))

    def _binary(self, function: Callable[..., Any], node: Node) -> Any:
        first, second, *more = node.args
        dtype = value_of(node).dtype
        if function in _COMPARISONS.values():
            operands = (1 if isinstance(x, torch.SymInt) else x for x in map(value_of, node.args))
            dtype = torch.result_type(*operands)
        right = self._cast(second, dtype)
        if (alpha := node.kwargs.get("alpha", more[0] if more else 1)) != 1:
            right = op.multiply(right, self._cast(alpha, dtype))
        return function(self._cast(first, dtype), right)

    def _power(self, node: Node) -> Any:
        """Products are vectorised, and can join the kernels around them."""
        if (exponent := node.args[1]) not in (2, 3):
            return self._pow(node)
        return reduce(op.multiply, [self._cast(node.args[0], node)] * int(exponent))

    def _sliced(self, node: Node, length: Any, step: int) -> Any:
        """From the axis and the start that are the node's next arguments."""
        source, axis, start = [*node.args, 0, 0][:3]
        x, start = self.env[source], value_of(start or 0)
        if are_equal(extent := x.ty.shape[axis], length):
            return x
        begin = self._variables.extent(start)
        if self._variables.shape_at([start], self._variables.first)[0] < 0:
            begin += extent
        end = begin + (length - 1) * step + 1
        return op.strided_slice(x, [axis], [begin], [end], [step], assume_inbound=True)

    def _inbound_slice(self, node: Node) -> Any:
        """Its length is PyTorch's, in which Dynamo's guards have settled each min and max."""
        given = dict(enumerate(node.args))
        axis, step = given.get(1, 0), given.get(4, 1)
        return self._sliced(node, self._shape(node)[axis], step)

    def _product(self, left: Any, right: Any) -> Any:
        """A linear layer reads its weights where they lie, or each call would transpose them."""
        is_turned = right.target == aten.permute.default and list(right.args[1]) == [1, 0]
        if not is_turned or right.args[0] not in self.env or right.args[0] in self._frozen:
            return op.matmul(self.env[left], self.env[right])
        dtype = value_of(left).dtype
        wide = dtype_name(
            torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        )

        def linear(x: Any, weights: Any) -> Any:
            k = te.reduce_axis((0, x.shape[1]), "k")
            return te.compute(
                (x.shape[0], weights.shape[0]),
                lambda i, j: te.sum(x[i, k].astype(wide) * weights[j, k].astype(wide), k),
                "linear",
            )

        result = self.block_builder.emit_te(linear, self.env[left], self.env[right.args[0]])
        return result if wide == dtype_name(dtype) else op.astype(result, dtype_name(dtype))

    def _product_and_bias(self, node: Node) -> Any:
        if node.kwargs:
            return self._addmm(node)
        return op.add(self._product(*node.args[1:]), self.env[node.args[0]])

    def _taken(self, table: Any, axis: int, indices: Any, from_end: bool = False) -> Any:
        """TVM's own warns that it checks no index, although the build adds those checks."""
        first = axis % table.ty.ndim
        last = first + indices.ty.ndim

        def take(x: Any, places: Any) -> Any:
            def element(*at: Any) -> Any:
                index = long(places(*at[first:last]))
                index = from_start(index, x.shape[first]) if from_end else index
                return x(*at[:first], index, *at[last:])

            shape = [*x.shape[:first], *places.shape, *x.shape[first + 1 :]]
            return te.compute(shape, element, "take")

        return self.block_builder.emit_te(take, table, indices)

    def _indexed(self, node: Node) -> Any:
        x, indices = self.retrieve_args(node)
        given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
        return self._taken(x, *given[0], True) if len(given) == 1 else self._index_tensor(node)

    def _index_copy(self, node: Node) -> Any:
        """Each place looks for the last index that names it, so this is no serial scatter."""
        x, axis, index, source = self.retrieve_args(node)
        shape, axis = list(x.ty.shape), axis % x.ty.ndim
        places = self._emit(op.arange(0, shape[axis], 1, "int64"))
        checked = self._taken(places, 0, index)  # fails on an index that is out of range
        names = op.equal(op.expand_dims(places, 1), checked)
        numbers = op.arange(0, index.ty.shape[0], 1, "int64")
        last = self._emit(op.max(op.where(names, numbers, relax.const(-1, "int64")), 1))
        is_new = op.greater_equal(last, relax.const(0, "int64"))
        is_new = op.reshape(is_new, [shape[axis], *[1] * len(shape[axis + 1 :])])
        return op.where(is_new, op.take(source, last, axis, "clip"), x)

    def _attention(self, node: Node) -> list[Any]:
        """As a product, a softmax and a product, which the recipe makes one kernel."""
        given = node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
        if given["dropout_p"]:
            raise ValueError("it has dropout")
        dtype = value_of(given["query"]).dtype
        wide = torch.promote_types(dtype, torch.float32)
        queries, keys, values = (self._cast(given[x], wide) for x in ("query", "key", "value"))
        (batch, heads, length, depth), (_, groups, total, _) = queries.ty.shape, keys.ty.shape

        def repeated(x: Any) -> Any:
            if are_equal(heads, groups):
                return x
            rows = [total, x.ty.shape[3]]
            x = op.broadcast_to(op.expand_dims(x, 2), [batch, groups, heads // groups, *rows])
            return op.reshape(x, [batch, heads, *rows])

        scores = op.matmul(queries, op.permute_dims(repeated(keys), [0, 1, 3, 2]))
        scale = int(depth) ** -0.5 if given["scale"] is None else given["scale"]
        scores, hidden = op.multiply(scores, self._cast(scale, wide)), self._cast(-math.inf, wide)
        if given["is_causal"]:
            rows, columns = (op.arange(0, each, 1, "int64") for each in (length, total))
            scores = op.where(op.less_equal(columns, op.expand_dims(rows, 1)), scores, hidden)
        if mask := given["attn_mask"]:
            scores = op.add(scores, bias := self._cast(mask, wide))
        result = op.matmul(op.nn.softmax(scores), repeated(values))
        if mask:  # PyTorch gives zeros for a row that is wholly hidden
            is_seen = op.max(
                op.astype(op.not_equal(bias, hidden), dtype_name(wide)), -1, keepdims=True
            )
            zero = self._cast(0, wide)
            result = op.where(op.greater(is_seen, zero), result, zero)
        return [result if wide == dtype else op.astype(result, dtype_name(dtype))]


def is_item(node: Node) -> bool:
    """Whether it takes one of the results of an operator that has several."""
    return node.target is operator.getitem
