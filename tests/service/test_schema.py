"""Schemathesis sends what the OpenAPI document allows and what it forbids, and gets no 500."""

import contextlib
import itertools
import unittest

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.db.steps import begun, winning
from tests.support import service_of
from tunery.core.settings import Settings
from tunery.db.store import Store
from tunery.service.app import create_app

pytestmark = pytest.mark.slow

# Each request to these that gets far enough loads TVM.
SLOW = "/v1/models", "/v1/compile", "/v1/jobs/{id}/kernel"


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def service(request, tmp_path_factory):
    url = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else None
    settings = Settings(home=tmp_path_factory.mktemp("home"), database_url=url)
    with contextlib.closing(Store(settings)) as store:
        lease, _ = begun(store)
        store.leases.commit(lease, winning(1.0))
        store.jobs.cancel(lease.job_id)
        yield service_of(store), lease.job_id


def test_no_request_gives_a_server_error(service):
    schema = schemathesis.openapi.from_asgi("/openapi.json", create_app(service[0], "token"))
    operations, statuses = [result.ok() for result in schema.get_all_operations()], set()
    for operation, mode in itertools.product(operations, schemathesis.GenerationMode):
        is_slow = operation.path.startswith(SLOW)

        @hypothesis.settings(max_examples=2 if is_slow else 20)
        @hypothesis.given(
            operation.as_strategy(generation_mode=mode), hypothesis.strategies.booleans()
        )
        def send(case, to_a_real_job):
            if to_a_real_job and "id" in (case.path_parameters or {}) and "kernel" not in case.path:
                case.path_parameters["id"] = service[1]
            response = case.call(headers={"Authorization": "Bearer token"})
            case.validate_response(response, checks=[not_a_server_error])
            statuses.add(response.status_code)

        # A route with no parameters cannot be called wrongly.
        with contextlib.suppress(hypothesis.errors.Unsatisfiable, unittest.SkipTest):
            send()
    assert {200, 202, 404, 422} <= statuses
