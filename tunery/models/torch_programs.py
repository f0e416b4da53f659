"""A `torch.export` program as a Relax module. PyTorch is imported only once one is given."""

import sys
import warnings
from pathlib import Path
from typing import Any

from tunery.compiler.dimensions import MAX_SIZE, Dims, Range, written
from tunery.core.errors import InvalidError, summary_of
from tunery.workloads.model import PYTORCH_PROGRAM


def is_program(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.export.ExportedProgram)


def save(program: Any, path: Path) -> None:
    import torch

    torch.export.save(program, path)


def user_inputs(program: Any) -> list[Any]:
    """The placeholders that callers fill, each with a fake tensor in `meta["val"]`."""
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def dims_of(program: Any, given: Dims) -> dict[str, int | str]:
    """The range of each symbol in the inputs' shapes, by its name. `given` takes precedence.

    A symbol may be named there as `input:axis`, since PyTorch does not keep the name of a `Dim`.
    """
    import torch

    symbols = {
        f"{node.name}:{axis}": extent.node.expr
        for node in user_inputs(program)
        for axis, extent in enumerate(node.meta["val"].shape)
        if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol
    }
    known = symbols | {str(symbol): symbol for symbol in symbols.values()}
    if unknown := sorted(given.keys() - known.keys()):
        has = f"it has {', '.join(symbols)}" if symbols else "all its dimensions are fixed"
        raise InvalidError(f"the model has no dynamic dimension {unknown[0]}; {has}", "dims")
    dims = {str(known[name]): value for name, value in given.items()}
    for place, symbol in symbols.items():
        bounds = program.range_constraints[symbol]
        if str(symbol) not in dims and not bounds.upper <= MAX_SIZE:
            cause = (
                f"give {place} a greatest size, with Dim(max=...) or dims={{{place!r}: '1..512'}}"
            )
            raise InvalidError(cause, PYTORCH_PROGRAM)
        if str(symbol) not in dims:
            dims[str(symbol)] = written(str(Range(max(1, int(bounds.lower)), int(bounds.upper))))
    return dims


def module_of(program: Any, given: Dims) -> tuple[Any, dict[str, int | str]]:
    """The module, with its weights as constants, and the dimensions for its variables."""
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    if not all(isinstance(node.meta.get("val"), torch.Tensor) for node in user_inputs(program)):
        raise InvalidError("all its inputs must be tensors", PYTORCH_PROGRAM)
    dims = dims_of(program, given)
    try:
        # PyTorch warns here of its own use of what it has deprecated.
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = program.run_decompositions()
            signature = program.graph_signature
            if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
                raise ValueError("it changes its inputs or its buffers")
            return from_exported_program(program, run_ep_decomposition=False), dims
    except Exception as error:
        raise InvalidError(f"TVM cannot convert it: {summary_of(error)}", PYTORCH_PROGRAM) from None
