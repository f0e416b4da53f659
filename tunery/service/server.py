"""`tunery serve`: the API and, unless there is a fleet, a search worker and a CPU measurer."""

import contextlib
import gc
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import uvicorn
from sqlalchemy.exc import OperationalError

from tunery.core.errors import TuneryError
from tunery.core.settings import Settings
from tunery.core.startup import require_fleet
from tunery.db.store import Store
from tunery.service.access import is_loopback
from tunery.service.app import create_app
from tunery.service.context import Service
from tunery.workers.admission import Admission
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tvm_tasks import TvmTasks

SHUTDOWN_SECONDS = 3


class Workers(NamedTuple):
    """Whoever works on the jobs."""

    store: Store
    job_queued: Callable[[], None]
    is_alive: Callable[[], bool]


def serve(settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    token, read_token = (
        t.get_secret_value() if t else None for t in (settings.token, settings.read_token)
    )
    if token is None and not is_loopback(host):
        raise TuneryError(f"set TUNERY_TOKEN to serve on {host}, which others can reach", "--host")
    # Uvicorn raises the signal again once it has stopped, and the worker has yet to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        _listen(host, port) as listener,
        (_fleet if settings.redis_url else _own_worker)(settings) as workers,
        contextlib.closing(TvmTasks(settings)) as tvm_tasks,
        contextlib.closing(Admission(settings)) as admission,
    ):
        service = Service(
            workers.store,
            workers.job_queued,
            lambda: workers.is_alive() and not server.should_exit,
            tvm_tasks,
            admission,
        )
        app = create_app(service, token, read_token)
        config = uvicorn.Config(app, access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
        server: uvicorn.Server = uvicorn.Server(config)
        name = f"[{host}]" if ":" in host else host
        announce(f"http://{name}:{listener.getsockname()[1]}")
        gc.freeze()  # or each full collection stalls all requests while it walks the imports
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


@contextlib.contextmanager
def _own_worker(settings: Settings) -> Iterator[Workers]:
    with (
        contextlib.closing(WorkerProcesses(settings)) as processes,
        contextlib.closing(Store(settings)) as store,
    ):
        from tunery.workers.worker import Worker  # XGBoost, which a fleet's API does without

        worker = Worker(store, processes, settings)
        thread = threading.Thread(target=worker.serve, name="worker")
        thread.start()
        try:
            yield Workers(store, worker.wake, thread.is_alive)
        finally:
            worker.stop()
            thread.join()


@contextlib.contextmanager
def _fleet(settings: Settings) -> Iterator[Workers]:
    require_fleet()
    from tunery.fleet.queue import Queue

    assert settings.redis_url is not None
    with contextlib.closing(Store(settings)) as store:
        queue = Queue(settings.redis_url.get_secret_value(), store.leases)

        def job_queued() -> None:
            with contextlib.suppress(
                OperationalError
            ):  # the job is stored, and a worker will call it
                queue.send_next()

        yield Workers(store, job_queued, lambda: True)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise TuneryError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
