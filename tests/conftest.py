import contextlib
import fcntl
import json
import os

import hypothesis
import pytest

from tests.fleet.servers import Postgres
from tests.standins import install
from tests.support import Server
from tunery.core.settings import Settings
from tunery.db.store import Store
from tunery.workers.processes import WorkerProcesses

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Slow files go first, or the run would end with one of them alone on the machine."""
    quick = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path in quick)


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """A folder that all the processes of a run share, so that they build each thing once."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory, builds):
    """No test may touch the developer's store, or wait for their jobs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TUNERY_")]:
            patch.delenv(name)
        folder = tmp_path_factory.mktemp("session")
        patch.setenv("TUNERY_HOME", str(folder))
        patch.setenv("TUNERY_CPU_LOCK", str(folder / "cpu.lock"))
        patch.setenv("TUNERY_CACHE", str(builds / "cache"))
        patch.setenv("TUNERY_THREADS", "2")
        # Tests run side by side, and threads that spin while they wait would starve the others.
        patch.setenv("TVM_THREAD_POOL_SPIN_COUNT", "0")
        yield


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home")


@pytest.fixture
def store(settings):
    with contextlib.closing(Store(settings)) as store:
        yield store


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def processes():
    with contextlib.closing(WorkerProcesses(Settings())) as processes:
        yield processes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="session")
def standin(builds):
    """The environment variables of a machine with a stand-in for a GPU."""
    (folder := builds / "standin").mkdir(exist_ok=True)
    with (folder / "variables.json").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (text := file.read()):
            file.write(text := json.dumps(install(folder)))
    return json.loads(text)
