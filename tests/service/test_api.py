"""The routes, on a store that no worker serves."""

import contextlib
import io
import json
import subprocess
import sys
import zipfile

import pytest
from fastapi.testclient import TestClient

from tests.db.steps import begun, winning
from tests.support import SMALL_MATMUL, service_of
from tunery.core.results import Timing
from tunery.db.store import Store
from tunery.job_request import MAX_REQUEST_BYTES
from tunery.service.app import create_app
from tunery.workers.tvm_tasks import MOST_WAITING

JSON = {"Content-Type": "application/json"}


def client_of(store, token=None, working=True):
    app = create_app(service_of(store, working), token)
    return TestClient(app, base_url="http://127.0.0.1:8000")


@pytest.fixture
def client(store):
    return client_of(store)


def submit(client, **options):
    return client.post("/v1/jobs", json={"workload": SMALL_MATMUL, **options})


def problem(response, status):
    assert response.status_code == status, response.text
    assert list(response.json()) == ["errors"]
    assert "Traceback" not in response.text
    first = response.json()["errors"][0]
    return first["field"], first["cause"]


def test_a_submitted_job_is_queued_with_a_default_budget(client):
    response = submit(client)
    assert response.status_code == 202
    job = client.get(response.headers["Location"]).json()
    assert job == response.json()
    assert (job["state"], job["trials_done"], job["best"], job["error"]) == (
        "queued",
        0,
        None,
        None,
    )
    assert (job["trials"], job["seconds"], job["target"]) == (None, 60, "cpu")
    assert submit(client, trials=5).json()["seconds"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"workload": SMALL_MATMUL | {"m": 0}}, "workload.m", "(got 0)"),
        ({"workload": SMALL_MATMUL | {"n": -1}}, "workload.n", "(got -1)"),
        ({"workload": {"op": "fft"}}, "workload.op", "unknown operator 'fft'"),
        ({"workload": SMALL_MATMUL | {"colour": 1}}, "workload.colour", "unknown field"),
        ({"workload": SMALL_MATMUL | {"dtype": "float7"}}, "workload.dtype", "float7"),
        ({"workload": SMALL_MATMUL | {"m": 10**6, "n": 10**6}}, "workload", "limit of 2 GiB"),
        (
            {"workload": {"op": "conv2d", "c": 1, "h": 2, "w": 2, "k": 1, "kernel": 3}},
            "workload.kernel",
            "larger than its input",
        ),
        ({"workload": {"op": "tir", "module": "def f(): pass"}}, "workload.module", "not JSON"),
        ({"workload": "matmul"}, "workload", "dictionary"),
        ({"target": "abacus"}, "target", "unknown target 'abacus'"),
        ({"target": "cuda:pascal"}, "target", "unknown target"),
        ({"target": {"kind": "abacus"}}, "target", "unknown target kind"),
        ({"target": "nvidia/nvidia-h1000"}, "target", "TVM has no tag"),
        ({"target": "rocm:gfx1100"}, "target", "64-wide wavefronts"),
        ({"target": {"kind": "llvm", "mcpu": "abacus"}}, "target", "no processor 'abacus'"),
        ({"target": {"kind": "hexagon", "mcpu": "v1"}}, "target", "unknown mcpu"),
        ({"workload": {"op": "matmul", "m": 1, "n": 1}}, "workload.k", "give it a value"),
        ({"workload": {"m": 1}}, "workload.op", "name an operator"),
        (
            {"workload": {"op": "conv2d", "c": 1, "h": 2, "w": 2, "k": 1, "kernel": 0}},
            "workload.kernel.0",
            "(got 0)",
        ),
        ({"target": 7}, "target", "unknown target"),
        ({"trials": -1}, "trials", "(got -1)"),
        ({"seconds": 0}, "seconds", "(got 0)"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"trails": 5}, "trails", "did you mean trials?"),
    ],
)
def test_a_bad_request_names_its_field_and_stores_nothing(client, options, field, cause):
    found_field, found_cause = problem(submit(client, **options), 422)
    assert found_field == field
    assert cause in found_cause
    assert client.get("/v1/jobs").json()["jobs"] == []


@pytest.mark.parametrize(
    ("body", "headers", "field"),
    [
        (b'{"workload": ', JSON, "body"),
        (b"", JSON, "body"),
        (b"[]", JSON, "body"),
        (b"[" * 100_000, JSON, "body"),
        (b"\xff\xfe\xfa", JSON, "body"),
        (b'{"workload": {"op": "reduce", "shape": []}, "seconds": NaN}', JSON, "seconds"),
        (b'{"workload": {"op": "reduce", "shape": [], "\\ud800": 1}}', JSON, r"workload.\ud800"),
        (
            b'{"workload": {"op": "reduce", "shape": []}}',
            {"Content-Type": "text/plain"},
            "Content-Type",
        ),
    ],
    ids=["cut", "empty", "list", "deep", "binary", "nan", "surrogate", "not marked as json"],
)
def test_a_body_that_is_not_a_request(client, body, headers, field):
    assert problem(client.post("/v1/jobs", content=body, headers=headers), 422)[0] == field


def test_a_body_saved_on_windows(client):
    text = json.dumps({"workload": SMALL_MATMUL}, indent=2).replace("\n", "\r\n")
    response = client.post("/v1/jobs", content=text.encode("utf-8-sig"), headers=JSON)
    assert response.json()["workload"] == submit(client).json()["workload"]


def test_a_large_body_is_refused_with_or_without_its_length(client):
    body = b" " * (MAX_REQUEST_BYTES + 1)
    for content in (body, iter([body])):
        assert "32 MiB" in problem(client.post("/v1/jobs", content=content, headers=JSON), 413)[1]


def test_a_full_queue_refuses_until_a_job_ends(settings):
    client = client_of(Store(settings.model_copy(update={"max_queued_jobs": 1})))
    job = submit(client).json()
    assert "TUNERY_MAX_QUEUED_JOBS" in problem(submit(client), 429)[1]
    assert client.post(f"/v1/jobs/{job['id']}/cancel").json()["state"] == "cancelled"
    assert submit(client).status_code == 202


def test_jobs_are_listed_in_pages(client):
    ids = [submit(client).json()["id"] for _ in range(3)]
    client.post(f"/v1/jobs/{ids[1]}/cancel")

    def listed(**query):
        page = client.get("/v1/jobs", params=query).json()
        return [job["id"] for job in page["jobs"]], page["next"]

    assert listed(limit=2) == ([ids[2], ids[1]], ids[1])
    assert listed(limit=2, before=ids[1]) == ([ids[0]], None)
    assert listed(state="cancelled") == ([ids[1]], None)


@pytest.mark.parametrize(
    ("path", "status", "field"),
    [
        *((f"/v1/jobs/nope{rest}", 404, "id") for rest in ("", "/log", "/trials", "/events")),
        ("/v1/logs?target=cpu", 404, "target"),
        ("/v1/logs?target=abacus", 422, "target"),
        ("/v1/jobs?limit=0", 422, "limit"),
        ("/v1/jobs?state=asleep", 422, "state"),
        ("/v1/nothing", 404, "path"),
    ],
)
def test_every_error_has_the_same_shape(client, path, status, field):
    assert problem(client.get(path), status)[0] == field


def test_a_job_without_a_result_has_no_log(client):
    job = submit(client).json()
    assert "queued" in problem(client.get(f"/v1/jobs/{job['id']}/log"), 409)[1]


def test_every_example_is_accepted(client):
    document = client.get("/openapi.json").json()
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    requests = [example["value"] for example in body["examples"].values()]
    catalog = client.get("/v1/operators").json()["operators"]
    requests += [{"workload": operator["example"]} for operator in catalog]
    assert len(requests) == 2 * len(catalog) >= 8
    assert all(client.post("/v1/jobs", json=each).status_code == 202 for each in requests)
    assert all("dtype" in operator["schema"]["properties"] for operator in catalog)
    assert "HTTPValidationError" not in json.dumps(document)
    assert "Errors" in document["components"]["schemas"]


def test_health_follows_the_worker(store):
    assert client_of(store).get("/healthz").status_code == 200
    assert "worker" in problem(client_of(store, working=False).get("/healthz"), 503)[1]


@pytest.mark.parametrize("header", [{"Host": "site.example"}, {"Origin": "http://site.example"}])
def test_a_web_page_cannot_use_the_service(client, header):
    assert problem(client.get("/v1/jobs", headers=header), 403)[0] in header


def test_a_token_is_required_once_set(store):
    client = client_of(store, token="secret")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic secret"}):
        assert problem(client.get("/v1/jobs", headers=headers), 401)[0] == "Authorization"
    allowed = {"Authorization": "Bearer secret", "Host": "tunery.example"}
    assert client.get("/v1/jobs", headers=allowed).status_code == 200
    assert client.get("/healthz").status_code == 200


@pytest.mark.slow
def test_the_api_and_the_worker_do_not_load_tvm():
    check = "import sys, tunery.service.server, tunery.cli.tune; print('tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.parametrize("path", ["/v1/models", "/v1/imports"])
def test_an_upload_is_refused_before_it_is_read(client, path):
    assert problem(client.post(path, headers={"Content-Length": str(3 << 30)}), 413)[0] == "body"
    assert problem(client.post(path, files={"file": b"x"}), 422)[0] == "Content-Type"
    assert problem(client.post(path, params={"target": "abacus"}), 422)[0] == "target"
    with contextlib.ExitStack() as others:
        for _ in range(MOST_WAITING):
            others.enter_context(client.app.state.service.tvm_tasks.place())
        assert "under way" in problem(client.post(path), 429)[1]


def test_a_read_only_token_cannot_write(store):
    service = service_of(store)
    client = TestClient(create_app(service, "writer", "reader"))
    client.headers["Authorization"] = "Bearer reader"
    assert client.get("/v1/jobs").status_code == client.get("/metrics").status_code == 200
    assert problem(submit(client), 403) == ("Authorization", "this token may only read")
    client.headers["Authorization"] = "Bearer writer"
    assert submit(client).status_code == 202


def test_a_repeated_submission_with_a_key_gives_the_same_job(client):
    client.headers["Idempotency-Key"] = "build-17"
    assert submit(client, priority=3).json() == submit(client, priority=3).json()
    assert problem(submit(client), 409)[0] == "Idempotency-Key"


def test_records_are_listed_in_pages(client, store):
    for name in "123":
        store.leases.commit(begun(store, name)[0], winning(float(name)))
    first = client.get("/v1/records", params={"limit": 2}).json()
    rest = client.get("/v1/records", params={"after": first["next"]}).json()
    assert [record["latency_s"] for record in first["records"] + rest["records"]] == [1, 2, 3]
    assert rest["next"] is None


def test_jobs_are_searched_and_tuned_more(client):
    first = submit(client, target="CUDA:sm_90", trials=3).json()
    other = submit(client).json()
    more = client.post(f"/v1/jobs/{first['id']}/more", json={"seconds": 5})
    assert (more.status_code, more.json()["trials"], more.json()["seconds"]) == (202, None, 5)
    assert problem(client.post(more.headers["Location"] + "/more", json={"trials": -1}), 422)

    def found(**params):
        return [job["id"] for job in client.get("/v1/jobs", params=params).json()["jobs"]]

    assert found(target="cuda:sm_90", search="MatMul k=29") == [more.json()["id"], first["id"]]
    assert found(search=other["id"]) == found(target="cpu") == [other["id"]]
    assert found(search="m=_7") == []
    assert problem(client.get("/v1/jobs?target=abacus"), 422)[0] == "target"


def test_a_body_of_other_bytes_is_not_quoted(client):
    answer = client.post("/v1/jobs", content=b"\x08\x07\x12\xff\xfe\x80", headers=JSON)
    assert problem(answer, 422) == ("body", "not valid JSON: it is not text in UTF-8")


def test_a_replaced_untimed_record_leaves_the_list_and_the_targets_log(client, store):
    def untimed_log():
        return client.get("/v1/logs", params={"timing": "none"})

    def titles():
        manifest = zipfile.ZipFile(io.BytesIO(untimed_log().content)).read("manifest.json")
        return [each["title"] for each in json.loads(manifest)["workloads"]]

    for name in "12":
        store.leases.commit(begun(store, name)[0], winning(None, timing=Timing.NONE))
    assert titles() == ["workload 1", "workload 2"]
    store.leases.commit(begun(store, "1")[0], winning(1.0))
    assert titles() == ["workload 2"]
    records = client.get("/v1/records").json()["records"]
    assert [(r["title"], r["timing"]) for r in records] == [
        ("workload 2", "none"),
        ("workload 1", "measured"),
    ]
    store.leases.commit(begun(store, "2")[0], winning(1.0))
    assert "there are some with timing measured" in problem(untimed_log(), 404)[1]
