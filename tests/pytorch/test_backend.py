"""`torch.compile(..., backend="tunery")`, and exported programs, against eager PyTorch."""

import re
import subprocess
import sys
from importlib.machinery import PathFinder

import pytest

from tests.support import PATIENCE_SECONDS, Server, environment

pytestmark = pytest.mark.slow

# Other tests hide PyTorch from TVM, so each of these runs in a process of its own.
NETWORK = """
import warnings
import torch
from torch import nn

torch.manual_seed(0)
torch.set_grad_enabled(False)
network = nn.Sequential(nn.Embedding(50, 24), nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU()).eval()

def tokens(length):
    return torch.randint(50, (1, length))
"""
COMPILED = """
options = {"trials": 4, "freezing": True}
compiled = torch.compile(network, backend="tunery", dynamic=True, options=options)
with warnings.catch_warnings():
    warnings.filterwarnings("error", "Tunery leaves")
    for length in (9, 2, 30):
        torch.testing.assert_close(compiled(x := tokens(length)), network(x), atol=1e-4, rtol=1e-4)
    print("three sizes", file=__import__("sys").stderr, flush=True)
    shifted = tokens(10)[:, 1:]
    torch.testing.assert_close(compiled(shifted), network(shifted), atol=1e-4, rtol=1e-4)
    network[2].bias.add_(1)
    torch.testing.assert_close(compiled(x), network(x), atol=1e-4, rtol=1e-4)
"""
AS_EAGER = """
warnings.filterwarnings("error", "Tunery leaves")
network = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh()).eval()
compiled, x = torch.compile(network, backend="tunery", options={"trials": 0}), torch.randn(5, 6)

def fused_step():
    with torch.enable_grad():
        network(x).sum().backward()
    torch.optim.Adam(network.parameters(), lr=0.1, fused=True).step()

def new_statistics():
    network.train()(3 * x + 1)
    network.eval()

last = None
for change in (network.eval, lambda: network[0].weight.data.mul_(2), fused_step, new_statistics):
    change()
    assert last is None or not torch.allclose(last, network(x))
    torch.testing.assert_close(compiled(x), last := network(x), atol=1e-4, rtol=1e-4)

def several(x):
    doubled = x * 2
    return x.clone(), x.reshape(-1).clone(), torch.zeros(2, 3), doubled, doubled.clone()

compiled, before = torch.compile(several, backend="tunery", options={"trials": 0}), x.clone()
for _ in range(2):
    for actual, expected in zip(compiled(x), several(before), strict=True):
        torch.testing.assert_close(actual, expected)
        actual.add_(1)
"""
LEFT_TO_PYTORCH = """
def unusual(x):
    return torch.special.i0e(x) + 1

with warnings.catch_warnings(record=True) as caught:
    x = torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(unusual, backend="tunery")(x), unusual(x))
    before = x.clone()
    row, rest = torch.compile(lambda x: (x[0], x + 1), backend="tunery")(x)
    assert row.zero_() is row and not x[0].any()
    torch.testing.assert_close(rest, before + 1)
    with torch.enable_grad():
        torch.compile(network, backend="tunery")(tokens(4)).sum().backward()
assert network[2].weight.grad is not None
print(*(each.message for each in caught), sep="\\n")
"""
IN_PARTS = """
first, second = nn.Linear(6, 8), nn.Linear(8, 5)

def mixed(x, count, rows):
    hidden = first(x).t().sin()
    noisy = torch.special.i0e(hidden) + torch.rand(8, 1)
    count += 1
    x[0].mul_(2)
    result = second(noisy.t())[rows] ** 3 + hidden[-1, -2]
    return result, result[1:], hidden, x.t(), x.shape[0] + 1, None

compiled = torch.compile(mixed, backend="tunery", dynamic=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for length, rows in ((7, [2, 0, 1]), (11, [0, -1, 3]), (4, [1, 1, 1])):
        x, outcomes = torch.randn(length, 6), []
        for function in (compiled, mixed):
            torch.manual_seed(length)
            given = x.clone(), torch.zeros(2), torch.tensor(rows)
            results = function(*given)
            results[1].add_(1)  # each of these changes another tensor too
            results[3].add_(1)
            outcomes.append((results, given, results[2].stride()))
        torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    try:
        compiled(x, torch.zeros(2), torch.tensor([0, 1, 99]))
    except IndexError:
        print("refused")
print(*(each.message for each in caught if "Tunery" in str(each.message)), sep="\\n")
"""
ATTENTION = """
from torch.nn.attention import SDPBackend, sdpa_kernel

warnings.filterwarnings("error", "Tunery leaves")
attend = nn.functional.scaled_dot_product_attention

def both(q, k, v, mask):
    return attend(q, k, v, mask, enable_gqa=True), attend(q, k, v, is_causal=True, enable_gqa=True)

q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 8)
compiled, mask = torch.compile(both, backend="tunery"), torch.rand(2, 1, 5, 7) < 0.7
for change in (q.clone, mask[0, 0, 1].zero_, lambda: q[1, 2, 3].fill_(torch.nan)):
    change()
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's faster kernel can turn NaN into zero
        expected = both(q, k, v, mask)
    actual = compiled(q, k, v, mask)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
"""
GENERATE = """
import sys
from transformers import LlamaConfig, LlamaForCausalLM

warnings.filterwarnings("error", "Tunery leaves")
sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
decoder, prompt = LlamaForCausalLM(config).eval(), tokens(5)
settings = {"min_new_tokens": 70, "max_new_tokens": 70}
settings |= {"return_dict_in_generate": True, "output_logits": True}

for cache in ("dynamic", "static"):
    torch.compiler.reset()
    expected = decoder.generate(prompt, cache_implementation=cache, **settings)
    decoder.forward = torch.compile(decoder.forward, backend="tunery")
    actual = decoder.generate(prompt, cache_implementation=cache, **settings)
    del decoder.forward
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    print("next cache", file=sys.stderr, flush=True)
"""
BUDGET = """
def broken(x):
    x = x @ x
    torch._dynamo.graph_break()
    return x.softmax(1)

options, x = {"trials": 1}, torch.randn(16, 16)
for function in (broken, lambda x: x.sum(1)):
    compiled = torch.compile(function, backend="tunery", options=options)
    torch.testing.assert_close(compiled(x), function(x), atol=1e-4, rtol=1e-4)
"""
EXPORTED = """
import sys, tunery
from tunery.compiler.runtime.run_model import Model

length = torch.export.Dim("length", max=20)
program = torch.export.export(network, (tokens(7),), dynamic_shapes=({1: length},))
with tunery.Client(sys.argv[1]) as client:
    job = client.wait(client.submit(program, trials=0))
    executable, coverage = client.compile(program, job)
assert job.comparison.outcome == "agrees" and not coverage.missing, (job.comparison, coverage)
for size in (1, 20):
    [actual] = Model(executable)(input=(x := tokens(size)).numpy()).values()
    torch.testing.assert_close(torch.from_numpy(actual), network(x), atol=1e-4, rtol=1e-4)
"""


@pytest.fixture(autouse=True)
def _needs_pytorch():
    if not PathFinder.find_spec("torch"):
        pytest.skip("it needs PyTorch, which .ci/run installs")


def run(program, home, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", NETWORK + program, *arguments],
        env=environment(home),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_by_default_it_follows_every_change_of_weights_and_its_results_are_its_own(tmp_path):
    assert run(AS_EAGER, tmp_path).stderr.count("agrees with eager") == 2


def test_with_freezing_sizes_share_one_build_and_a_changed_weight_gets_another(tmp_path):
    before, _, after = run(COMPILED, tmp_path).stderr.partition("three sizes")
    assert before.count("agrees with eager") == 1 and after.count("agrees with eager") >= 1


def test_what_it_cannot_take_stays_with_pytorch(tmp_path):
    messages = run(LEFT_TO_PYTORCH, tmp_path).stdout
    assert "leaves a graph to PyTorch" in messages
    assert "i0e" in messages and "it needs gradients" in messages


def test_single_operators_stay_with_pytorch_and_views_and_changes_are_eagers(tmp_path):
    done = run(IN_PARTS, tmp_path)
    refused, warning = done.stdout.splitlines()
    assert refused == "refused" and done.stderr.count("agrees with eager") == 2
    assert "i0e (TVM cannot convert it)" in warning and "rand (it draws random" in warning
    assert "addmm" not in warning


def test_attention_is_eagers_for_shared_heads_hidden_rows_and_nan(tmp_path):
    assert run(ATTENTION, tmp_path).stderr.count("agrees with eager") == 1


def test_a_decoder_generates_eagers_tokens_with_few_builds_and_no_search(tmp_path):
    if not PathFinder.find_spec("transformers"):
        pytest.skip("it needs transformers, which .ci/run installs")
    said = run(GENERATE, tmp_path).stderr
    assert [each.count("agrees with eager") for each in said.split("next cache")] == [3, 2, 0]
    assert "is tuning" not in said


def test_the_graphs_of_one_compiled_function_share_its_budget(tmp_path):
    said = run(BUDGET, tmp_path).stderr
    assert re.findall(r"Tunery is (\w+)", said) == ["tuning", "building", "tuning"]


def test_the_client_takes_an_exported_program_with_its_dims(tmp_path):
    with Server(tmp_path) as server:
        assert "Warning" not in run(EXPORTED, tmp_path, server.url).stderr
