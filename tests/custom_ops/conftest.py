import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.models import small
from tests.support import tunery


def compile_file(model, out, *words):
    """Every part is kept, whichever side would be faster. Gives the report."""
    arguments = "compile", model, "--out", out, "--trials", 0, "--json", *words
    result = tunery(out.parent / "home", *arguments, *["--no-race"] * ("--race" not in words))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def options_for(*folders):
    options = onnxruntime.SessionOptions()
    for folder in folders:
        options.register_custom_ops_library(str(folder / "kernels.so"))
    return options


def session_in(folder, options=None):
    return onnxruntime.InferenceSession(folder / "model.onnx", options or options_for(folder))


def tokens(batch, length, seed=0):
    return {"ids": np.random.default_rng(seed).integers(-50, 50, (batch, length))}


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A folder with source.onnx and its compiled form, for up to 4 by 64 tokens."""
    random, node = np.random.default_rng(1), onnx.helper.make_node
    sizes = {"table": (50, 96), "first": (96, 256), "second": (256, 96)}
    weights = {name: random.normal(size=shape).astype("f4") / 8 for name, shape in sizes.items()}
    nodes = [
        node("Gather", ["table", "ids"], ["x"]),
        node("MatMul", ["x", "first"], ["wide"]),
        node("Tanh", ["wide"], ["hidden"]),
        node("MatMul", ["hidden", "second"], ["y"]),
        node("Identity", ["y"], ["again"]),
    ]
    shapes = {"ids": ["batch", "length"]}
    model = small.varying(nodes, shapes, weights, ("y", "again", "x"), integers=["ids"])
    onnx.helper.set_model_props(model, {"licence": "kept"})
    folder = tmp_path_factory.mktemp("encoder")
    onnx.save(model, folder / "source.onnx")
    for name in ("config.json", "tokenizer.json", "passwords.json"):
        (folder / name).write_text("{}")
    compile_file(folder / "source.onnx", folder / "out", "--dim=batch=1..4", "--dim=length=1..64")
    return folder
