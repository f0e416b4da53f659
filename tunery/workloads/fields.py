"""Field types that accept values as people type them."""

import difflib
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tunery.core.errors import InvalidError, brief

MAX_RANK = 8
MAX_EXTENT = 2**31 - 1

_DTYPE_NAMES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32", "single"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("i8", "s8"), "int8"),
    "u8": "uint8",
    **dict.fromkeys(("fp8", "f8", "float8", "e4m3", "e4m3fn", "float8_e4m3"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
    **dict.fromkeys(("i4", "s4"), "int4"),
}


class Fields(BaseModel):
    """A model whose keys are matched without regard to case, and that refuses unknown ones."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = fold_keys(data)
        for key in data:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key[:40], cls.model_fields, n=1)
                hint = f"did you mean {close[0]}? " if close else ""
                known = ", ".join(cls.model_fields)
                raise InvalidError(f"unknown field; {hint}the fields are {known}", key[:80])
        return data


def fold_keys(data: dict[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in data.items():
        name = key.strip().lower().replace("-", "_")
        if name in folded:
            raise InvalidError("given twice", name[:80])
        folded[name] = value
    return folded


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InvalidError(f"should be a number (got {str(value).lower()})")
    return value


def _not_a_range(value: Any) -> Any:
    if isinstance(value, str) and ".." in value:
        cause = "only the command line and the client take a range, in the fields that may vary"
        raise InvalidError(f"{cause} (got {brief(value)})")
    return value


def dtype_named(text: str) -> str:
    """The usual name for one such as `FP16`. Any other text is only put in lower case."""
    name = text.strip().lower().removeprefix("np.").removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def _dtype(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (name := dtype_named(value)) == "float":
        raise InvalidError("'float' is 32 bits in C and 64 in NumPy; write float32 or float64")
    return name


def _integers(value: Any) -> Any:
    """Read `3`, `3x3`, `3,3`, `(3, 3)` and `[3, 3]` as lists."""
    if isinstance(value, str):
        parts = re.findall(r"[^\s,xX\N{MULTIPLICATION SIGN}]+", value.strip().strip("[]()"))
        if any(re.fullmatch(r"0\d+", part) for part in parts):
            raise InvalidError(f"{brief(value)} is ambiguous: write no thousands separators")
        return parts
    return [value] if isinstance(value, int | float) else value


def _repeated_to(length: int) -> BeforeValidator:
    """A list of this length, for which a shorter one may stand that fills it by repeating."""

    def repeat(value: Any) -> Any:
        items = _integers(value)
        if not isinstance(items, list | tuple):
            return items
        lengths = sorted({1, length // 2 or 1, length})
        if len(items) not in lengths:
            raise InvalidError(f"give {' or '.join(map(str, lengths))} numbers, not {len(items)}")
        return list(items) * (length // len(items))

    return BeforeValidator(repeat, json_schema_input_type=int | list[int])


Number = BeforeValidator(_not_boolean)
Lowercase = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) else v)
Uppercase = BeforeValidator(lambda v: v.strip().upper() if isinstance(v, str) else v)

Extent = Annotated[int, Field(ge=1, le=MAX_EXTENT), Number, BeforeValidator(_not_a_range)]
Margin = Annotated[int, Field(ge=0, le=MAX_EXTENT), Number]
Shape = Annotated[tuple[Extent, ...], Field(max_length=MAX_RANK), BeforeValidator(_integers)]
Axes = Annotated[
    tuple[Annotated[int, Number], ...], Field(max_length=MAX_RANK), BeforeValidator(_integers)
]
Single = Annotated[tuple[Extent, ...], _repeated_to(1)]
Pair = Annotated[tuple[Extent, ...], _repeated_to(2)]
Triple = Annotated[tuple[Extent, ...], _repeated_to(3)]
Margins1d = Annotated[tuple[Margin, ...], _repeated_to(2)]
Margins2d = Annotated[tuple[Margin, ...], _repeated_to(4)]
Margins3d = Annotated[tuple[Margin, ...], _repeated_to(6)]
Layout2d = Annotated[Literal["NCHW", "NHWC"], Uppercase]
DType = Annotated[Literal["float16", "bfloat16", "float32", "float64"], BeforeValidator(_dtype)]
PoolDType = Annotated[
    Literal["float16", "bfloat16", "float32", "float64", "uint8"], BeforeValidator(_dtype)
]
ProductDType = Annotated[
    Literal[
        "float16", "bfloat16", "float32", "float64", "int8", "int4", "float8_e4m3fn", "float8_e5m2"
    ],
    BeforeValidator(_dtype),
]
