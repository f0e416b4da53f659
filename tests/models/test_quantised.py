"""Models as ONNX Runtime's quantisers write them become integer kernels, and agree with it."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.kernels import HOST
from tests.models import small
from tests.models.test_cpu_graphs import LENGTH, WIDTH, Graph, floats, kernels_called, projections
from tests.support import tunery
from tunery.compiler.build import build_model
from tunery.compiler.kernels.cpu.choice import families_of
from tunery.compiler.kernels.cpu.machine import cpu_of
from tunery.compiler.runtime import run_model
from tunery.compiler.tir.attributes import CONSTANTS
from tunery.compiler.tir.nests import nests_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the log covers")]
RANDOM = np.random.default_rng(8)
SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return small.write_empty_log(tmp_path_factory.mktemp("log"), mcpu=str(HOST.attrs["mcpu"]))


def built(model, log, dims=None):
    """It has passed the check against ONNX Runtime."""
    executable, _ = build_model.build(build_model.load_onnx(model, dims), log)
    return run_model.Model(executable)


def exactly(model, inputs):
    """A QDQ graph runs in floats. Only its optimiser keeps ONNX Runtime's integer sums exact."""
    options = onnxruntime.SessionOptions()
    if not any(re.search("Integer|QLinear", node.op_type) for node in model.graph.node):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def kernels_of(model):
    prepared = build_model.prepare(build_model.load_onnx(model), HOST)
    return [prepared[each] for each in kernels_called(prepared)]


def products_in(kernels):
    return [each for each in kernels if any(nest.factors() for nest in nests_of(each) or ())]


def family_of(kernel):
    return families_of(kernel, HOST, cpu_of(HOST), {})[-1]


def with_own_domain(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def network():
    """A stem, a pool, two residual blocks, a depthwise and a grouped layer, and a head."""
    g = Graph(x=floats(1, 3, 20, 22))

    def conv(x, filters, depth, size, **attributes):
        weights = floats(filters, depth, size, size) / size + 0.01
        return g("Conv", x, weights, floats(filters), pads=[size // 2] * 4, **attributes)

    x = g("MaxPool", g("Relu", conv("x", 32, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        x = g("Relu", g("Add", conv(g("Relu", conv(x, 16, 32, 3)), 32, 16, 1), x))
    x = conv(g("Relu", conv(x, 32, 1, 3, group=32, strides=[2, 2])), 48, 16, 1, group=2)
    x = g("Flatten", g("GlobalAveragePool", x))
    return g, g("Gemm", x, floats(10, 48), floats(10), transB=1)


def saved(graph, output, folder):
    model = graph.model(output)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    return folder / "float.onnx", folder / "model.onnx"


def statically(graph, output, folder, **options):
    examples = iter([graph.inputs])
    reader = type("Reader", (), {"get_next": lambda _: next(examples, None)})()
    quantization.quantize_static(*saved(graph, output, folder), reader, **options)
    return onnx.load(folder / "model.onnx")


def assert_within_steps(actual, expected):
    """A value at a tie may move a later one by a level."""
    assert np.abs(actual - expected).max() <= 2.01 * np.ptp(expected) / 200


@pytest.mark.parametrize(
    ("form", "data", "weights", "per_channel"),
    [
        (QuantFormat.QDQ, UNSIGNED, SIGNED, True),
        (QuantFormat.QDQ, SIGNED, SIGNED, False),
        (QuantFormat.QDQ, UNSIGNED, UNSIGNED, True),
        (QuantFormat.QOperator, UNSIGNED, SIGNED, True),
        (QuantFormat.QOperator, UNSIGNED, UNSIGNED, False),
    ],
)
def test_a_network_stays_in_bytes_and_its_layers_share_functions(
    form, data, weights, per_channel, log, tmp_path
):
    g, output = network()
    options = {"activation_type": data, "weight_type": weights, "per_channel": per_channel}
    model = statically(g, output, tmp_path, quant_format=form, **options)
    assert_within_steps(built(model, log).run([g.inputs["x"]])[0], exactly(model, g.inputs))
    kernels = kernels_of(model)
    *layers, head = products_in(kernels)
    assert len(layers) == 7 and len(kernels) <= 12
    assert layers[1].same_as(layers[3]) and layers[2].same_as(layers[4])
    assert {str(each.params[at].dtype)[-4:] for each in layers for at in (0, -1)} <= {
        "int8",
        "at32",
    }
    assert {str(each.params[-1].dtype)[-4:] for each in layers[:-1]} == {"int8"}
    families = list(map(family_of, [*layers, head]))
    assert [each.name for each in families].count("window_tiles") == 1
    assert all(each.unit.group > 1 for each in families if each.name != "window_tiles")


def encoder():
    g = Graph(x=floats(2, LENGTH, WIDTH))
    queries, keys, values = projections(g)
    mixed = g("MatMul", g("Softmax", g("MatMul", queries, keys)), values)
    x = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([2, LENGTH, WIDTH]))
    for _ in range(2):
        x = g("Relu", g("Add", g("MatMul", x, floats(WIDTH, WIDTH)), floats(WIDTH)))
    return g, x


@pytest.mark.parametrize(("weights", "per_channel"), [(SIGNED, False), (SIGNED, True)])
def test_a_product_finds_its_inputs_range_and_rounds_it_itself(weights, per_channel, log, tmp_path):
    g, output = encoder()
    paths = saved(g, output, tmp_path)
    quantization.quantize_dynamic(*paths, weight_type=weights, per_channel=per_channel)
    model = onnx.load(paths[1])
    assert_within_steps(built(model, log).run([g.inputs["x"]])[0], exactly(model, g.inputs))
    joined, attention, first, second = kernels_of(model)
    assert int(joined.params[-1].shape[-1]) == 3 * WIDTH and first.same_as(second)
    assert family_of(attention).name == "fused_attention"
    assert family_of(joined).unit.group > 1 and family_of(first).unit.group > 1


@pytest.mark.parametrize("make", [network, encoder])
def test_unsigned_weights_with_a_range_found_at_run_time(make, log, tmp_path):
    g, output = make()
    quantization.quantize_dynamic(*saved(g, output, tmp_path), weight_type=UNSIGNED)
    model = onnx.load(tmp_path / "model.onnx")
    assert_within_steps(built(model, log).run([g.inputs["x"]])[0], exactly(model, g.inputs))


def test_a_product_of_two_quantised_activations_is_in_integers(log, tmp_path):
    g, output = encoder()
    model = statically(g, output, tmp_path, activation_type=UNSIGNED)
    assert_within_steps(built(model, log).run([g.inputs["x"]])[0], exactly(model, g.inputs))
    families = list(map(family_of, products_in(kernels_of(model))))
    assert len(families) == 7 and all(each.unit.group > 1 for each in families)


def n_bits(bits, block, level, has_zeros):
    depth, columns, blocks = 3 * block, 40, 3
    constants = {
        "codes": RANDOM.integers(256, size=(columns, blocks, block * bits // 8), dtype="uint8"),
        "scales": floats(columns, blocks),
        "zeros": RANDOM.integers(256, size=(columns, -(-blocks * bits // 8)), dtype="uint8"),
    }
    names = ["x", *list(constants)[: 2 + has_zeros]]
    fields = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    nodes = [helper.make_node("MatMulNBits", names, ["y"], domain="com.microsoft", **fields)]
    return with_own_domain(small.varying(nodes, {"x": [1, "rows", depth]}, constants))


@pytest.mark.parametrize(
    ("bits", "block", "level", "has_zeros"),
    [(4, 32, 4, False), (4, 64, 4, True), (8, 128, 4, True), (4, 32, 1, False)],
)
def test_an_input_is_rounded_only_at_the_accuracy_level_that_asks(
    bits, block, level, has_zeros, log
):
    model = n_bits(bits, block, level, has_zeros)
    library, exact = built(model, log, {"rows": "1..40"}), onnx.ModelProto()
    exact.CopyFrom(model)
    next(x for x in exact.graph.node[0].attribute if x.name == "accuracy_level").i = 1
    for rows in (1, 7, 40):
        x = floats(1, rows, 3 * block)
        [actual], expected = library.run([x]), exactly(exact, {"x": x})
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert 1e-3 < error < 1e-2 if level == 4 else error < 1e-6


def nibbles(kind, *shape):
    limits = ml_dtypes.iinfo(kind)
    return RANDOM.integers(limits.min, limits.max, shape, endpoint=True).astype(kind)


@pytest.mark.parametrize("kind", ["int4", "uint4"])
@pytest.mark.parametrize(
    ("scales", "attributes"), [((3, 24), {"axis": 0, "block_size": 32}), ((24,), {}), ((), {})]
)
def test_weights_of_four_bits_stay_packed(kind, scales, attributes, log):
    x, levels = floats(3, 90), nibbles(kind, 90, 24)
    scale, zero = np.asarray(floats(*scales)), np.asarray(nibbles(kind, *scales))
    nodes = [
        helper.make_node("DequantizeLinear", ["levels", "scale", "zero"], ["w"], **attributes),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = small.graph(nodes, {"x": x}, {"levels": levels, "scale": scale, "zero": zero}, opset=21)
    model.ir_version = 10
    scale, zero = (p.repeat(32, 0)[:90] if attributes else p for p in (scale, zero.astype("f4")))
    expected = x @ ((levels.astype("float64") - zero) * scale)
    np.testing.assert_allclose(built(model, log).run([x])[0], expected, atol=1e-4)
    [kernel] = kernels_of(model)
    assert str(kernel.params[int(kernel.attrs[CONSTANTS][0])].dtype) == "uint32"


@pytest.mark.parametrize(
    ("table", "zero", "attributes"),
    [
        (RANDOM.integers(256, size=(9, 24), dtype="uint8"), None, {"bits": 4}),
        (RANDOM.integers(256, size=(9, 24), dtype="uint8"), (9, 2), {"bits": 4}),
        (RANDOM.integers(256, size=(9, 48), dtype="uint8"), (9, 3), {"bits": 8}),
        (nibbles("int4", 9, 45), None, {}),
        (nibbles("uint4", 9, 45), None, {}),
        (nibbles("uint4", 9, 45), (9, 3), {}),
        (nibbles("int4", 45, 9), (3, 9), {"gather_axis": 1, "quantize_axis": 0}),
    ],
)
def test_a_table_is_dequantised_as_it_is_read(table, zero, attributes, log):
    ids = np.array([[8, 0, -2], [3, 3, 1]])
    constants = {"table": table, "scales": floats(*((3, 9) if len(table) == 45 else (9, 3)))}
    if zero:
        constants["zero"] = RANDOM.choice(table.ravel(), zero)
    names, own = (
        ["table", "ids", *list(constants)[1:]],
        {"domain": "com.microsoft", "block_size": 16},
    )
    nodes = [helper.make_node("GatherBlockQuantized", names, ["y"], **own, **attributes)]
    model = with_own_domain(small.graph(nodes, {"ids": ids}, constants, opset=21))
    model.ir_version = 10
    np.testing.assert_allclose(built(model, log).run([ids])[0], exactly(model, {"ids": ids}), 1e-6)


def test_operands_that_a_model_rounds_to_bfloat16_stay_narrow(log):
    g = Graph(x=floats(9, 64))
    x = g("Cast", g("Cast", "x", to=onnx.TensorProto.BFLOAT16), to=onnx.TensorProto.FLOAT)
    weights = g("Cast", floats(64, 48).astype("bfloat16"), to=onnx.TensorProto.FLOAT)
    model = g.model(g("MatMul", x, weights))
    np.testing.assert_allclose(
        built(model, log).run([g.inputs["x"]])[0], exactly(model, g.inputs), atol=1e-5
    )
    assert family_of(products_in(kernels_of(model))[0]).product.dtypes[:2] == ("bfloat16",) * 2


@pytest.mark.parametrize("kind", ["static", "dynamic", "4 bits"])
def test_no_trial_fails(kind, tmp_path):
    path, dims = tmp_path / "model.onnx", []
    if kind == "static":
        statically(*network(), tmp_path, activation_type=UNSIGNED, per_channel=True)
    elif kind == "dynamic":
        quantization.quantize_dynamic(*saved(*encoder(), tmp_path))
    else:
        onnx.save(n_bits(4, 32, 4, True), path)
        dims = ["--dim", "rows=1..64"]
    result = tunery(tmp_path / "home", "tune", path, *dims, "--trials", 10, "--json")
    assert result.returncode == 0, result.stderr
    job = json.loads(result.stdout)
    assert job["trials_done"] and not job["trials_failed"]
    assert job["comparison"]["outcome"] == "agrees"
