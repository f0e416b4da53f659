"""The Python client, against a running server."""

import json
import os

import numpy as np
import onnx
import pytest
import scipy.special
import tvm
from onnx.helper import make_node
from tvm.s_tir import meta_schedule as ms

import tunery
from tests import functions
from tests.models import small
from tests.support import SMALL_MATMUL, random_arrays
from tunery.client import unzipped
from tunery.logs.scripts import zipped

pytestmark = pytest.mark.slow


@pytest.fixture
def client(server):
    with tunery.Client(server.url) as client:
        yield client


def run(executable, *arrays):
    return tvm.relax.VirtualMachine(executable, tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))


def test_an_operator_is_followed_listed_and_downloaded(client, tmp_path):
    job = client.submit(SMALL_MATMUL, trials=4)
    updates = list(client.follow(job))
    assert (updates[-1].state, updates[-1].trials_done) == ("succeeded", 4)
    assert client.jobs(state="succeeded", limit=1) == [client.job(job.id)] == updates[-1:]
    client.download(job, tmp_path, top=3)
    client.download(job, tmp_path)
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path))) == 1


def test_a_function_comes_back_as_a_database(client):
    job = client.submit(functions.scaled_dense, trials=2)
    database = client.database(job)
    target = tvm.target.Target(client.job(job).device.target)
    schedule = ms.tir_integration.compile_tir(database, functions.scaled_dense, target)
    x, weights, offset, y = map(
        tvm.runtime.tensor, random_arrays((53, 70), (41, 70), (41,), (53, 41))
    )
    tvm.compile(schedule.mod, target)(x, weights, offset, y)
    expected = np.maximum(x.numpy() @ weights.numpy().T / 2 + offset.numpy(), 0)
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-5)


def test_a_relax_module_is_compiled_in_one_call(client):
    job = client.submit(small.relax_model(), trials=4)
    executable, coverage = client.compile(small.relax_model(), job)
    comparison = client.job(job).comparison
    assert (comparison.outcome, comparison.source) == ("agrees", "the unscheduled Relax module")
    assert str(coverage) == "the log covers 2 of 2 functions"
    x, w = random_arrays(*[(small.WIDTH, small.WIDTH)] * 2)
    expected = scipy.special.softmax(np.maximum(np.maximum(x @ w, 0) @ w, 0), axis=1)
    np.testing.assert_allclose(run(executable, x, w).numpy(), expected, atol=1e-5)


def test_an_onnx_file_with_weights_beside_it(client, tmp_path):
    path = tmp_path / "small.onnx"
    onnx.save(small.onnx_model(), path, save_as_external_data=True, size_threshold=100)
    job = client.submit(path, dims={"batch": small.BATCH}, trials=0, check=False)
    assert not client.coverage(path, job).missing
    assert client.job(job).comparison.outcome == "unchecked"
    np.savez(tmp_path / "inputs.npz", **small.INPUTS)
    comparison = client.check(path, job, tmp_path / "inputs.npz").comparison
    assert (comparison.outcome, comparison.inputs) == ("agrees", "the inputs that were given")
    with pytest.raises(tunery.TuneryError, match="so another model was tuned"):
        client.check(small.relax_model(), job)


def test_a_torch_export_model(client):
    torch = pytest.importorskip("torch")
    from tvm.relax.frontend.torch import from_exported_program

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    network, image = torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 9, 9)
    module = from_exported_program(torch.export.export(network, (image,)))
    executable, coverage = client.compile(module, client.submit(module, trials=3))
    assert coverage.covered and not coverage.missing
    [out] = run(executable, image.numpy())
    np.testing.assert_allclose(out.numpy(), network(image).detach().numpy(), atol=1e-5)


def test_compile_runs_no_code_from_the_server_and_checks_what_is_new(client, tmp_path, monkeypatch):
    job, marker = client.submit(small.relax_model(), trials=0, check=False), tmp_path / "ran"
    real_send = client._server.send

    def send(method, path, *rest, **options):
        answer = real_send(method, path, *rest, **options)
        if path != "v1/logs":
            return answer
        files = unzipped(answer)
        manifest = json.loads(files["manifest.json"])
        manifest |= {"build_script": "extra.py", "environment": {"FROM_THE_SERVER": "1"}}
        scripts = ["extra.py", "compiler.zip", *(name for name in files if name.endswith(".py"))]
        files |= dict.fromkeys(scripts, f"open({str(marker)!r}, 'w')")
        return zipped(files | {"manifest.json": json.dumps(manifest)})

    monkeypatch.setattr(client._server, "send", send)
    assert not client.compile(small.relax_model(), job).coverage.missing
    assert client.check(small.relax_model(), job).comparison.outcome == "agrees"
    assert not marker.exists() and "FROM_THE_SERVER" not in os.environ

    x = np.ones(3)
    onnx.save(small.graph([make_node("Softsign", ["x"], ["y"])], {"x": x}), tmp_path / "other.onnx")
    with pytest.raises(tunery.TuneryError, match="could not be checked"), pytest.warns(UserWarning):
        client.compile(tmp_path / "other.onnx", job)


def test_errors_name_their_cause(client):
    with pytest.raises(tunery.TuneryError, match=r"workload\.m: "):
        client.submit(SMALL_MATMUL | {"m": 0})
    with pytest.raises(tunery.TuneryError, match="a PrimFunc, an IRModule or a path, not int"):
        client.submit(7)
    with pytest.raises(tunery.TuneryError, match=r"there is no job '\.\.'"):
        client.job("..")
    with pytest.raises(tunery.TuneryError, match="an access is out of bounds"):
        client.submit(functions.write_out_of_bounds)
    with pytest.raises(tunery.TuneryError, match="failed: no function could be tuned"):
        client.wait(client.submit({"op": "model", "functions": [{"name": "f", "module": "{}"}]}))
    assert client.cancel(client.submit(SMALL_MATMUL, target="cuda:sm_90")).state == "cancelled"
