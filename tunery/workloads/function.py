"""What the rest of Tunery knows of a TIR function, without TVM."""

from dataclasses import dataclass

from tunery.workloads.tensors import TensorSpec


@dataclass(frozen=True)
class Function:
    structural_hash: str
    module: str  # the JSON of the module that TVM looks up in a log
    script: str
    arguments: tuple[TensorSpec, ...]
    flops: float
    touched_bytes: float | None = None  # of its arguments
    sums_integers: bool | None = None  # most of its operations are in sums of integer products

    @property
    def title(self) -> str:
        shapes = (f"{argument.dtype}{list(argument.shape)}" for argument in self.arguments)
        return f"TIR function of {', '.join(shapes)}"
