"""Computing float16 and bfloat16 models in float32, as ONNX Runtime and PyTorch do.

TVM would compute in the tensors' own dtype, in which a sum of ones stops growing at 2048.
A model's inputs and outputs keep their dtypes.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, relax
from tvm.ir import Expr

from .relax_calls import operator_of, rewritten

# ruff: noqa: SIM905

NARROW = ("float16", "bfloat16")

PRODUCTS = frozenset(
    """
    matmul nn.conv1d nn.conv2d nn.conv3d nn.conv1d_transpose nn.conv2d_transpose nn.conv3d_transpose
    """.split()
)
# These round, so they always compute in float32.
_ARITHMETIC = frozenset(
    """
    acos acosh add asin asinh atan atan2 atanh collapse_sum_like collapse_sum_to cos cosh cumprod
    cumsum divide einsum erf ewise_fma exp floor_divide floor_mod image.affine_grid
    image.grid_sample image.resize2d image.resize3d log log_add_exp mean mod multiply
    nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.attention
    nn.attention_bias nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d nn.batch_norm
    nn.cross_entropy_with_logits nn.gelu nn.gelu_tanh nn.group_norm nn.instance_norm nn.layer_norm
    nn.leakyrelu nn.log_softmax nn.nll_loss nn.prelu nn.rms_norm nn.selu nn.silu nn.softmax
    nn.softplus outer power prod rsqrt sigmoid sin sinh sqrt square std subtract sum tan tanh
    variance vision.roi_align
    """.split()
)
# These are exact in any dtype, so they take float32 only where an operand already has it.
_EXACT = frozenset(
    """
    abs broadcast_to clip concat expand_dims flatten flip gather_elements gather_nd max maximum min
    minimum negative nn.batch_flatten nn.max_pool1d nn.max_pool2d nn.max_pool3d nn.pad nn.relu
    permute_dims repeat reshape split squeeze stack strided_slice take tile tril triu where
    """.split()
)


def compute_in_float32(module: IRModule, widen_products: bool = False) -> IRModule:
    """Compute in float32, and stay in it from one operator to the next.

    A product sums in float32, but keeps narrow operands for a GPU's tensor cores. With
    `widen_products` those become float32 too, which spares a CPU a conversion in its inner loop.
    """
    result = rewritten(widener := _Widener(module, widen_products), module)
    return result if widener.changed else module


def _dtype_of(value: Expr) -> str | None:
    return str(value.ty.dtype) if isinstance(value.ty, relax.TensorType) else None


def asking_for_float32(attrs: Any, is_product: bool) -> Any:
    """An operator's attributes, with float32 for any narrow dtype that they name."""
    if attrs is None:
        return None
    described = attrs.__tvm_ffi_type_info__
    fields = {field.name: getattr(attrs, field.name) for field in described.fields}
    for name in fields.keys() & {"dtype", "out_dtype"}:
        if is_product or str(fields[name]) in NARROW:
            fields[name] = tvm_ffi.dtype("float32")
    return tvm.ir.make_node(described.type_key, **fields)


@relax.expr_functor.mutator
class _Widener(relax.PyExprMutator):  # type: ignore[misc]
    """Puts casts around each operator, and leaves out a pair of its own that would meet."""

    def __init__(self, module: IRModule, widen_products: bool) -> None:
        super().__init__(module)
        self.changed = False
        self._widen_products = widen_products
        self._results: set[Any] = set()  # in float32, where the model had a narrow dtype

    def visit_call_(self, call: Expr) -> Expr:
        wanted, name, call = call.ty, operator_of(call), self.visit_expr_post_order(call)
        arguments = list(map(self._as_tuple, call.args))
        leaves = [leaf for each in arguments for leaf in getattr(each, "fields", [each])]
        if not (narrow := [leaf for leaf in leaves if _dtype_of(leaf) in NARROW]):
            return call
        if name in PRODUCTS:
            if self._widen_products:
                data, weight = arguments
                # A weight that is an argument would be converted whole, on every call.
                stays = name == "matmul" and self._is_argument(weight)
                arguments = [self._operand(data), weight if stays else self._operand(weight)]
        elif name in _ARITHMETIC or (
            name in _EXACT and any(self._uncast(leaf) in self._results for leaf in narrow)
        ):
            arguments = list(map(self._widened, arguments))
        else:
            return call
        self.changed = True
        attrs = asking_for_float32(call.attrs, name in PRODUCTS)
        return self._narrowed(relax.Call(call.op, arguments, attrs), wanted)

    def _widened(self, value: Any) -> Any:
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(self._widened, value.fields)))
        if _dtype_of(value) not in NARROW:
            return value
        if isinstance(value, tvm.ir.GenericConst):
            return relax.const(value.value.numpy().astype("float32"))
        if (wide := self._uncast(value)) in self._results:
            return wide
        return self.builder_.emit(relax.op.astype(value, "float32"))

    def _operand(self, value: Any) -> Any:
        """This also skips the casts that an earlier run of the pass left before products."""
        wide = self._uncast(value)
        return self._widened(value) if wide is None else wide

    def _narrowed(self, value: Any, wanted: Any) -> Any:
        """A name for a value that needs no cast would keep TVM from fusing it with its user."""
        value = self.builder_.normalize(value)
        if isinstance(wanted, relax.TupleType):
            whole = self.builder_.emit(value)
            items = [
                self._narrowed(relax.TupleGetItem(whole, place), field)
                for place, field in enumerate(wanted.fields)
            ]
            return relax.Tuple(list(map(self.builder_.emit, items)))
        if not isinstance(wanted, relax.TensorType) or str(wanted.dtype) == _dtype_of(value):
            return value
        self._results.add(result := self.builder_.emit(value))
        return relax.op.astype(result, str(wanted.dtype))

    def _uncast(self, value: Any) -> Any | None:
        """The float32 tensor from which a value was cast, if it can be used here."""
        made, is_in_this_block = self._definition(value)
        if operator_of(made) != "astype" or _dtype_of(made.args[0]) != "float32":
            return None
        is_local = isinstance(made.args[0], relax.DataflowVar)
        return made.args[0] if is_in_this_block or not is_local else None

    def _as_tuple(self, value: Expr) -> Expr:
        made, is_in_this_block = self._definition(value)
        return made if isinstance(made, relax.Tuple) and is_in_this_block else value

    def _is_argument(self, value: Any) -> bool:
        made, _ = self._definition(value)
        if operator_of(made) in _EXACT:
            return self._is_argument(made.args[0])
        return isinstance(made, relax.Var)

    def _definition(self, value: Expr) -> tuple[Any, bool]:
        """What computes a value, past names and tuples, and whether it is in this block."""
        if isinstance(value, relax.TupleGetItem):
            whole, is_local = self._definition(value.tuple_value)
            if not isinstance(whole, relax.Tuple):
                return value, is_local
            bound = whole.fields[value.index]
        elif isinstance(value, relax.Var) and (bound := self.lookup_binding(value)) is not None:
            is_local = isinstance(value, relax.DataflowVar)
        else:
            return value, True
        made, stays_local = self._definition(bound)
        return made, is_local and stays_local
