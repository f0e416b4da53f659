"""What every catalog operator provides."""

from abc import abstractmethod
from typing import Any

import numpy as np
from pydantic import ConfigDict

from tunery.workloads.fields import DType, Fields
from tunery.workloads.tensors import STORAGE_DTYPES, Array, TensorSpec

# What a form calls the fields whose names are no plain words.
_TITLES = {
    "dtype": "Data type",
    "kernel": "Window",
    "tf32": "Allow TF32",
    "transpose_a": "First input is transposed",
    "transpose_b": "Second input is transposed",
    "keepdims": "Keep the axes",
    "head_dim": "Head size",
    "kv_heads": "Heads of keys and values",
}


def _title_of(name: str, _: object) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def with_example(**example: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [example]})


class Operator(Fields):
    """A handy way to make a TIR function, with a NumPy reference for it.

    Only `compute` may import TVM: the API process uses everything else.
    """

    model_config = ConfigDict(field_title_generator=_title_of)

    op: str
    dtype: DType = "float32"

    @classmethod
    def example(cls) -> dict[str, Any]:
        return dict(cls.model_json_schema()["examples"][0])

    @abstractmethod
    def inputs(self) -> list[TensorSpec]:
        """The function's inputs, in order. The output is its last argument."""

    @abstractmethod
    def output_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def flops(self) -> float: ...

    @abstractmethod
    def compute(self, *inputs: Any) -> Any:
        """The output as a tensor expression."""

    def compute_with_native_math(self, *inputs: Any) -> Any:
        return self.compute(*inputs)

    @abstractmethod
    def reference(self, *inputs: Array) -> Array:
        """The output by NumPy, in the precision of the inputs."""

    def written(self) -> Array | None:
        """Which elements of the output the function writes, if it leaves some as they were."""
        return None

    def in_numpy(self) -> bool:
        """Whether `library_call` is what a NumPy user would run, and so worth timing."""
        return self.dtype != "bfloat16"

    def library_call(self, *inputs: Array, out: Array) -> Array:
        return self.reference(*inputs)

    def tensors(self) -> list[TensorSpec]:
        return [*self.inputs(), TensorSpec("out", self.output_shape(), self.output_dtype)]

    @property
    def accumulator(self) -> str:
        """Narrow dtypes are summed in wider ones, as the vendor libraries sum them."""
        return "float32" if self.dtype in ("float16", "bfloat16") else self.output_dtype

    @property
    def output_dtype(self) -> str:
        if self.dtype in STORAGE_DTYPES:
            return "float32"
        return "int32" if self.dtype in ("int8", "int4") else self.dtype

    def widened(self, element: Any) -> Any:
        """An element of an input, in the accumulator's dtype."""
        from tunery.compiler.tir import float8

        is_float8 = str(element.dtype) in STORAGE_DTYPES
        return (
            float8.decoded(element.asobject(), self.accumulator)
            if is_float8
            else element.astype(self.accumulator)
        )

    def rounded_inputs(self) -> tuple[int, ...]:
        """The inputs in whose terms a kernel may make a rounding error of their own dtype."""
        return ()

    def narrowed(self, total: Any) -> Any:
        """A tensor expression in the accumulator's dtype, as one in the output's."""
        from tvm import te

        if self.accumulator == self.output_dtype:
            return total
        return te.compute(total.shape, lambda *at: total[at].astype(self.output_dtype), name="out")

    def exact_reference(self, *inputs: Array) -> Array:
        """The output from float64, which also holds sums of int8 exactly. Packed words stay."""
        wide = (array if array.dtype == "uint32" else array.astype("float64") for array in inputs)
        return np.asarray(self.reference(*wide))

    def prim_func(self, native_math: bool = False) -> Any:
        from tvm import te

        inputs = [te.placeholder(spec.shape, spec.dtype, spec.name) for spec in self.inputs()]
        compute = self.compute_with_native_math if native_math else self.compute
        return te.create_prim_func([*inputs, compute(*self.unpacked(inputs))])

    def unpacked(self, inputs: list[Any]) -> list[Any]:
        """What `compute` is given."""
        return inputs

    def title(self) -> str:
        """The words that `tunery tune` takes for this operator."""
        fields = self.model_dump(mode="json", exclude_defaults=True, exclude={"op"})
        return " ".join([self.op, *(f"{key}={_word(value)}" for key, value in fields.items())])


def _word(value: object) -> str:
    if isinstance(value, list) and value:
        return ",".join(map(str, value))
    return str(value).lower()
