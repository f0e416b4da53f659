"""Small float32 models, examples for them, and choices that no timing has made."""

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node as node

from tests.models import small
from tunery.compiler.check.bound import example_digest
from tunery.precision.calibration import calibrated

MARKUP = "<b>up</b>"
OUTLIER = 60


def weights(seed, **shapes):
    random = np.random.default_rng(seed)
    sizes = {name: np.prod(shape[1:] if shape[2:] else shape[:1]) for name, shape in shapes.items()}
    return {n: (random.normal(size=s) / sizes[n] ** 0.5).astype("f4") for n, s in shapes.items()}


def products(seed=0):
    """Two products that share an input, a Gemm, and weights that are tied by a transpose."""
    nodes = [
        node("MatMul", ["x", "gate"], ["gated"]),
        node("MatMul", ["x", "up"], [MARKUP]),
        node("Tanh", ["gated"], ["squashed"]),
        node("Add", ["squashed", MARKUP], ["hidden"]),
        node("Gemm", ["hidden", "down", "bias"], ["narrow"], transB=1),
        node("Transpose", ["table"], ["tied"]),
        node("MatMul", ["narrow", "tied"], ["y"]),
    ]
    shapes = {"gate": (128, 256), "up": (128, 256), "down": (128, 256), "table": (40, 128)}
    return small.varying(nodes, {"x": ["rows", 128]}, weights(seed, bias=(128,), **shapes))


def rows(count, sizes=(24,), seed=1):
    random = np.random.default_rng(seed)
    shapes = [(sizes[place % len(sizes)], 128) for place in range(count)]
    return [{"x": random.normal(size=shape).astype("float32")} for shape in shapes]


def convolutions():
    """A residual block with a depthwise layer, in an opset that has no scales by channel."""
    nodes = [
        node("Conv", ["x", "stem", "bias"], ["first"], pads=[1] * 4),
        node("Relu", ["first"], ["stream"]),
        node("Conv", ["stream", "depthwise"], ["second"], pads=[1] * 4, group=32),
        node("Conv", ["second", "pointwise", "bias"], ["third"]),
        node("Add", ["third", "stream"], ["y"]),
    ]
    shapes = {"stem": (32, 16, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (32, 32, 1, 1)}
    return small.graph(nodes, images(1)[0], weights(0, bias=(32,), **shapes), opset=11)


def images(count):
    random = np.random.default_rng(2)
    return [{"x": random.random((1, 16, 10, 10), "float32")} for _ in range(count)]


def forced(model, examples, precision, max_error):
    """A job's `precision`, with every layer in one."""
    return {
        "max_error": max_error,
        "choices": [site.choice(precision) for site in calibrated(model, examples, 1)],
        "calibrated_on": [example_digest(list(each.values())) for each in examples],
        "identity": "forced",
        "seconds": 0,
    }


def saved(folder, model, examples):
    """The paths of the model and of the examples."""
    onnx.save(model, folder / "model.onnx")
    paths = [folder / f"{place}.npz" for place in range(len(examples))]
    for path, example in zip(paths, examples, strict=True):
        np.savez(path, **example)
    return folder / "model.onnx", paths


def runner(model):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda example: session.run(None, example)[0]


def worst_error(run, model, examples):
    pairs = zip(map(run, examples), map(runner(model), examples), strict=True)
    return max(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs)
