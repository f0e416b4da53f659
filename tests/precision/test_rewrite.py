"""Each precision as a rewrite of the graph, and the search's arithmetic. Nothing here is timed."""

import itertools
import math

import numpy as np
import pytest
from onnx.helper import make_node as node

from tests.models import small
from tests.precision import networks
from tests.precision.networks import forced, images, rows, runner, worst_error
from tunery.compiler.check.bound import relative_error
from tunery.compiler.precision.forms import packed
from tunery.compiler.precision.layers import groups_in
from tunery.compiler.precision.rewrite import lowered, upgraded
from tunery.precision import choice
from tunery.precision.calibration import calibrated
from tunery.precision.errors import Errors

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, NAN, -INF], [3.0, 4.0, NAN, -INF], 0.1),
        ([3.0, NAN], [3.0, 4.0], INF),
        ([3.0, 4.0], [3.0, INF], INF),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([0.0, 1e-9], [0.0, 0.0], INF),
        ([1000, 7], [1000, 7], 0),
        ([1000, 8], [1000, 7], INF),
        ([], [], 0),
        ([1.0], [1.0, 1.0], INF),
    ],
)
def test_the_error_is_defined_for_every_output(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


@pytest.mark.parametrize(
    ("make", "examples", "precision", "least", "most"),
    [
        (networks.products, rows, "bfloat16", 0.001, 0.008),
        (networks.products, rows, "int8_b32", 0.005, 0.02),
        (networks.products, rows, "int8_b128", 0.005, 0.025),
        (networks.products, rows, "int8", 0.005, 0.03),
        (networks.products, rows, "int4_b32", 0.05, 0.2),
        (networks.convolutions, images, "bfloat16", 0.0005, 0.008),
        (networks.convolutions, images, "int8", 0.002, 0.02),
    ],
)
def test_a_precision_has_the_error_of_its_bits(make, examples, precision, least, most):
    model, given = make(), examples(6)
    rewritten = lowered(model, forced(model, given[:4], precision, 1)["choices"])
    assert least < worst_error(runner(rewritten), model, given[4:]) < most
    assert rewritten.ByteSize() < 0.75 * model.ByteSize()  # the float32 weights are gone


def test_smoothing_saves_a_product_whose_input_has_a_loud_channel():
    loud = np.where(np.arange(128) == 5, networks.OUTLIER, 1).astype("float32")
    weights = networks.weights(0, w=(128, 64))["w"] / loud[:, None]
    model = small.varying([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 128]}, {"w": weights})
    given = [{"x": each["x"] * loud} for each in rows(6)]
    [smooth] = forced(model, given[:4], "int8", 1)["choices"]
    plain = smooth | {"smoothing": packed(np.ones(128))}
    errors = [worst_error(runner(lowered(model, [c])), model, given[4:]) for c in (smooth, plain)]
    assert errors[0] < errors[1] / 4


def test_a_convolutions_bias_makes_up_for_its_rounded_weights():
    given = [{"x": 1 + each["x"] / 100} for each in images(4)]
    nodes, weights = [node("Conv", ["x", "w"], ["y"])], networks.weights(0, w=(8, 16, 3, 3))
    model = small.graph(nodes, given[0], weights)
    [corrected] = forced(model, given[:2], "int8", 1)["choices"]
    plain = corrected | {"means": packed(np.zeros(16))}
    errors = [worst_error(runner(lowered(model, [c])), model, given) for c in (corrected, plain)]
    assert errors[0] < errors[1] / 2


def test_only_layers_with_constant_float32_weights_are_rounded():
    nodes = [
        node("MatMul", ["x", "x"], ["square"]),
        node("Gemm", ["square", "w"], ["scaled"], alpha=2.0),
        node("Identity", ["w"], ["tied"]),
        node("MatMul", ["scaled", "tied"], ["kept"]),
        node("Cast", ["kept"], ["wide"], to=11),
        node("MatMul", ["wide", "doubles"], ["y"]),
    ]
    x = np.eye(4, dtype="float32")
    model = small.graph(nodes, {"x": x}, {"w": x, "doubles": np.eye(4)})
    assert [group.names for group in groups_in(model.graph)] == [["kept"]]
    assert not calibrated(model, [{"x": x}, {"x": x * NAN}], 1)


def test_choices_for_another_graph_are_refused():
    choices = forced(networks.products(), rows(2), "int8", 1)["choices"]
    with pytest.raises(ValueError, match="no layer 'gated'"):
        lowered(networks.convolutions(), choices)


@pytest.mark.parametrize(
    ("make", "examples", "names"),
    [
        (networks.products, rows, ["int8", "int4_b32", "bfloat16"]),
        (networks.convolutions, images, ["int8", "float32", "bfloat16"]),
    ],
)
def test_one_session_gives_the_error_of_any_mix(make, examples, names):
    model, given = upgraded(make()), examples(3)
    sites = calibrated(model, given[:2], 1)
    options = list(itertools.product(range(3), sorted(set(names) - {"float32"})))
    errors = Errors(model, sites, options, given, 1)
    assert errors.of({}, 2) == 0
    for order in (names, names[1:] + names[:1]):
        rewritten = lowered(model, [s.choice(n) for s, n in zip(sites, order, strict=True)])
        expected = worst_error(runner(rewritten), model, given[2:])
        assert errors.of(dict(enumerate(order)), 2) == pytest.approx(expected, rel=0.05)


def test_a_precision_is_an_option_only_where_it_beats_all_the_more_exact_ones():
    times = [{"float32": 10, "int8_b32": 6, "int8": 5, "int4_b32": 7}, {"float32": 1, "int8": 1}]
    assert choice.savings_of(times) == {(0, "int8_b32"): 4, (0, "int8"): 5}


def test_the_most_error_for_the_least_time_goes_back_first():
    savings = {(0, "int8"): 100, (1, "int8"): 1, (2, "int8_b32"): 9, (2, "int8"): 10}
    squares = {(0, "int8"): 9, (1, "int8"): 1, (2, "int8_b32"): 0.1, (2, "int8"): 5}
    steps = [(2, "int8_b32"), (1, "float32"), (0, "float32"), (2, "float32")]
    assert choice.steps_of(savings, squares) == steps


@pytest.mark.parametrize("deadline", [INF, 0])
def test_the_search_finds_the_sensitive_layer_and_keeps_a_margin(deadline):
    """The first group's results are all but cancelled later, which magnifies their error."""
    nodes = [
        node("MatMul", ["x", "a"], ["large"]),
        node("Sub", ["large", "exact"], ["small"]),
        node("MatMul", ["small", "b"], ["hidden"]),
        node("MatMul", ["hidden", "b"], ["y"]),
    ]
    weights, given = networks.weights(0, a=(128, 128), b=(128, 128)), rows(12)
    weights["exact"] = 20 * weights["a"].sum(0)
    model = small.varying(nodes, {"x": ["n", 128]}, weights)
    given = [{"x": each["x"] + 20} for each in given]
    sites, savings = calibrated(model, given[:3], 1), {(place, "int8"): 1 for place in range(3)}
    errors = Errors(model, sites, list(savings), given, 1)
    squares = choice.squared_errors(errors, savings, [0], 0.05, deadline)
    mixes = choice.path_of(savings, choice.steps_of(savings, squares))
    mix = mixes[choice.first_within(errors, mixes, squares, range(6), 0.05, deadline)]
    assert mix[0] == "float32"
    assert not deadline or mix == {0: "float32", 1: "int8", 2: "int8"}
    rewritten = lowered(model, [site.choice(mix[place]) for place, site in enumerate(sites)])
    assert worst_error(runner(rewritten), model, given[6:]) < 0.05


def test_a_large_error_is_not_spent_on_a_small_saving():
    savings, squares = {(0, "int8"): 1, (1, "int8"): 40}, {(0, "int8"): 9e-4, (1, "int8"): 1e-4}
    mixes = choice.path_of(savings, choice.steps_of(savings, squares))
    assert choice.with_cheap_margin(mixes, savings, squares, 100, 0.05) == {0: "float32", 1: "int8"}
    assert choice.with_cheap_margin(mixes, savings, squares, 100, 0.5) == {0: "int8", 1: "int8"}


def test_errors_that_vary_between_examples_get_a_wider_margin():
    steady, varied = [0.029, 0.03, 0.03, 0.029], [0.01, 0.03, 0.015, 0.02]
    assert 0.03 < choice.likely_worst(steady) < 0.04 < choice.likely_worst(varied)
    assert choice.likely_worst([0, 0, 0, 0]) == 0
