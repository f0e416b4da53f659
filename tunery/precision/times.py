"""What each precision saves: groups of layers are built alone, and timed on this CPU."""

import math
import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tunery.compiler.build.build_model import Plan
from tunery.compiler.onnx.loading import module_of
from tunery.compiler.precision.forms import FLOAT32, MICROSOFT, Nodes, write
from tunery.compiler.precision.layers import Array, Layer, attributes_of
from tunery.compiler.precision.rewrite import LEAST_IR_VERSION, LEAST_OPSET
from tunery.compiler.runtime.run_model import Model, load_library, usable_cpus
from tunery.precision.calibration import Site

ROUNDS = 7
# Reading this much drives a layer's weights out of most CPUs' caches.
MOST_EVICTING_BYTES = 32 << 20
# A product is timed on about this many weights, in columns that fill any kernel's tiles.
MOST_WEIGHTS, WHOLE_COLUMNS = 1 << 20, 192
# Fetching a weight takes about as long as this many multiplications.
FETCH_WORK = 10
# Shapes of two kinds are this far apart, and one says nothing of the other.
UNLIKE = 20.0
# A shape of a new kind is timed even past the deadline, if it has this share of the work.
LEAST_SHARE = 0.02

Times = dict[str, float]  # by precision


def times_of(
    sites: Sequence[Site], usable: Collection[str], log: Path, deadline: float
) -> list[Times]:
    """Sites of one shape are timed once, and each core takes a shape at a time.

    Past the deadline, a shape takes the speeds of the most similar one that has been timed. So the
    next to be timed is the one that has much work and is least like those.
    """
    shapes, work = (
        {_shape_of(site): _narrowed(site) for site in sites},
        defaultdict[str, float](float),
    )
    for site in sites:
        work[_shape_of(site)] += _work(site)

    def nearest(shape: str, among: Iterable[str]) -> tuple[float, str]:
        distances = ((_distance(shapes[shape], shapes[each]), each) for each in among)
        return min(distances, default=(UNLIKE, ""))

    weight_bytes = sum(layer.weights.nbytes for site in sites for layer in site.group.layers)
    started: dict[str, Future[Times]] = {}
    with ProcessPoolExecutor(usable_cpus(), multiprocessing.get_context("fork")) as pool:
        while left := [shape for shape in shapes if shape not in started]:
            if len(busy := [x for x in started.values() if not x.done()]) >= usable_cpus():
                wait(busy, return_when=FIRST_COMPLETED)
            shape = max(left, key=lambda each: work[each] * nearest(each, started)[0])
            is_new = nearest(shape, started)[0] == UNLIKE
            is_needed = is_new and work[shape] > LEAST_SHARE * sum(work.values())
            if time.monotonic() > deadline and len(started) >= usable_cpus() and not is_needed:
                break
            started[shape] = pool.submit(_measured, shapes[shape], usable, log, weight_bytes)
    timed = {shape: each.result() for shape, each in started.items()}

    def times(site: Site) -> Times:
        distance, peer = (0, own) if (own := _shape_of(site)) in timed else nearest(own, timed)
        if distance == UNLIKE:
            return {}
        return {name: s * _work(site) / _work(shapes[peer]) for name, s in timed[peer].items()}

    return list(map(times, sites))


def _shape_of(site: Site) -> str:
    layers = [(each.weights.shape, attributes_of(each.node)) for each in site.group.layers]
    return repr([site.shape, layers])


def _narrowed(site: Site) -> Site:
    """A product's time is in proportion to its columns, so a very wide one is timed on some."""

    def narrowed(layer: Layer) -> Layer:
        count = max(MOST_WEIGHTS // len(layer.weights) // WHOLE_COLUMNS, 1) * WHOLE_COLUMNS
        bias = None if layer.bias is None else np.atleast_1d(layer.bias)[..., :count]
        return Layer(layer.node, layer.weights[:, :count], bias)

    layers = site.group.layers if site.group.is_convolution else map(narrowed, site.group.layers)
    return site._replace(group=site.group._replace(layers=list(layers)))


def _stride(layer: Layer) -> int:
    return math.prod(attributes_of(layer.node).get("strides", ()))


def _work(site: Site) -> float:
    """As a number of multiplications, roughly."""
    pixels = math.prod(site.shape) / site.shape[1 if site.group.is_convolution else -1]
    return sum((pixels / _stride(x) + FETCH_WORK) * x.weights.size for x in site.group.layers)


def _distance(first: Site, second: Site) -> float:
    def traits(site: Site) -> Array:
        """The channels that it sums, its uses of each weight, and its window, which counts most."""
        layer, size = site.group.layers[0], sum(x.weights.size for x in site.group.layers)
        depth = layer.weights.shape[site.group.is_convolution]
        window = math.prod(layer.weights.shape[2:])
        return np.log([depth, _work(site) / size, window**2, _stride(layer) ** (window > 1)])

    def kind(site: Site) -> object:
        is_grouped = attributes_of(site.group.layers[0].node).get("group", 1) > 1
        return site.group.is_convolution, is_grouped, site.precisions()

    distance = float(np.abs(traits(first) - traits(second)).sum())
    return min(distance, UNLIKE - 1) if kind(first) == kind(second) else UNLIKE


def _measured(site: Site, usable: Collection[str], log: Path, weight_bytes: int) -> Times:
    """In turns, on one thread. Threads that wait for each other would need an idle machine."""
    machines = {}
    for name in [FLOAT32, *(each for each in site.precisions() if each in usable)]:
        path = Path(tempfile.mkdtemp(dir=log), "alone.so")
        Plan(module_of(_alone(site, name), {}), log).write(path, check=False)
        machines[name] = (model := Model(load_library(path), threads=1)).engines.machine()
    x = np.random.default_rng(0).random(model.inputs["x"]["shape"], "float32")
    others = np.ones(min(weight_bytes, MOST_EVICTING_BYTES), "uint8")

    def in_turn(_: Any) -> Times:
        times = {}
        for name, machine in machines.items():
            others.max()  # as the model's other weights would be read
            times[name] = _seconds_in(machine, model.tensor("x", x.copy()))
        return times

    rounds = [model.engines.run(in_turn) for _ in range(ROUNDS)]
    # Each is a single short run, which other programs can only make longer.
    return {name: min(each[name] for each in rounds) for name in machines}


def _seconds_in(machine: Any, x: Any) -> float:
    calls = defaultdict[str, float](float)

    def note(_: Any, name: str, is_before: bool, *rest: Any) -> None:
        if not name.startswith("vm."):
            calls[name] += -time.perf_counter() if is_before else time.perf_counter()

    machine["set_instrument"](note)
    machine["main"](x)
    # In a model, what moves or rounds a convolution's input is part of the layer before it.
    return sum(seconds for name, seconds in calls.items() if "conv" in name) or sum(calls.values())


def _alone(site: Site, precision: str) -> onnx.ModelProto:
    """Images come and go with their channels last, as they do between a model's convolutions."""
    group, part, axes = site.group, Nodes("alone"), range(len(site.shape))
    order = [0, *axes[2:], 1] if group.is_convolution else list(axes)
    inner = part.add("Transpose", "x", perm=list(map(order.index, axes)))
    results = [f"result{place}" for place in range(len(group.layers))]
    write(part, group._replace(input=inner), site.choice(precision), results)
    outputs = [onnx.ValueInfoProto(name=part.add("Transpose", y, perm=order)) for y in results]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [site.shape[at] for at in order])
    graph = helper.make_graph(part.nodes, "alone", [x], outputs, part.constants)
    opsets = [helper.make_opsetid("", LEAST_OPSET), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=LEAST_IR_VERSION)
