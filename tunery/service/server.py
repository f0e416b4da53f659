"""The embedded deployment: the API, a search worker and a CPU measurer in one command."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from tunery.db.store import Store
from tunery.errors import TuneryError
from tunery.service.access import is_loopback
from tunery.service.app import create_app
from tunery.service.context import Service
from tunery.settings import Settings
from tunery.workers.errands import Errands
from tunery.workers.worker import Worker
from tunery.workers.workshop import Workshop

SHUTDOWN_SECONDS = 3


def serve(settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    token = settings.token.get_secret_value() if settings.token else None
    if token is None and not is_loopback(host):
        raise TuneryError(f"set TUNERY_TOKEN to serve on {host}, which others can reach", "--host")
    with (
        _listen(host, port) as listener,
        contextlib.closing(Workshop(settings)) as workshop,
        contextlib.closing(Store(settings)) as store,
        contextlib.closing(Errands(settings)) as errands,
    ):
        worker = Worker(store, workshop, settings)
        thread = threading.Thread(target=worker.serve, name="worker")
        service = Service(
            store, worker.wake, lambda: thread.is_alive() and not server.should_exit, errands
        )
        config = uvicorn.Config(
            create_app(service, token), access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        server: uvicorn.Server = uvicorn.Server(config)
        # Uvicorn raises the signal again once it has stopped, and the worker has yet to stop.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        thread.start()
        try:
            name = f"[{host}]" if ":" in host else host
            announce(f"http://{name}:{listener.getsockname()[1]}")
            with contextlib.suppress(KeyboardInterrupt):
                server.run([listener])
        finally:
            worker.stop()
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise TuneryError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
