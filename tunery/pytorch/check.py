"""Compares a part's build with eager PyTorch, in this process, where the weights already are."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tunery.compiler.check.agreement import FLOAT_DTYPES, Array, difference
from tunery.compiler.check.comparison import PERTURBED_RUNS
from tunery.compiler.check.source import perturbed
from tunery.compiler.dimensions import Sizes
from tunery.models.torch_source import as_array, as_tensor
from tunery.pytorch.importer import dtype_name, value_of
from tunery.pytorch.sizes import Variables


def resized(argument: Any, fake: Any, variables: Variables, sizes: Sizes) -> Any:
    """An argument at other sizes. Its own values are drawn again, so indices stay in range."""
    if not torch.is_tensor(argument):
        return variables.shape_at([fake], sizes)[0]
    if (shape := variables.shape_at(fake.shape, sizes)) == list(argument.shape):
        return argument
    if argument.dtype == torch.int64 and argument.ndim == 1 and (argument.diff() == 1).all():
        return torch.arange(*shape)  # positions, which have no one result if they repeat
    places = np.random.default_rng(0).integers(argument.numel(), size=shape)
    drawn = argument.take(torch.from_numpy(places))
    return torch.empty_permuted(shape, fake.dim_order(), dtype=drawn.dtype).copy_(drawn)


def fault_of(graph: Any, arguments: Sequence[Any], run: Callable[[], list[Any]]) -> str | None:
    """How the results of `run` differ from the graph's. None also if PyTorch refuses the inputs."""
    try:
        expected = tree_leaves(graph(*arguments))
    except (IndexError, RuntimeError):  # as when a length passes the end of a table
        return None
    tensors = filter(torch.is_tensor, map(value_of, graph.graph.nodes))
    dtypes = {dtype_name(each.dtype) for each in tensors}
    precision = next((each for each in FLOAT_DTYPES if each in dtypes), "float64")

    @functools.cache
    def after_rounding(seed: int) -> list[Array]:
        random = np.random.default_rng(seed)
        moved = [
            as_tensor(perturbed(as_array(x), precision, random)) if torch.is_tensor(x) else x
            for x in arguments
        ]
        return list(map(as_array, tree_leaves(graph(*moved))))

    def others(place: int) -> Iterator[Array]:
        return (after_rounding(seed)[place] for seed in range(PERTURBED_RUNS))

    for place, pair in enumerate(zip(run(), expected, strict=True)):
        actual, wanted = map(as_array, pair)
        found = difference(actual, wanted, precision, functools.partial(others, place))
        if found.fault:
            return f"result {place} {found.fault}"
    return None
