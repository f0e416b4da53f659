"""`tunery worker`: a Celery worker whose task is one slice of one job."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from celery import signals
from kombu.transport import redis, virtual
from redis.exceptions import RedisError
from sqlalchemy.exc import OperationalError

from tunery.core.errors import InvalidError, summary_of
from tunery.core.settings import Settings
from tunery.db.store import Store
from tunery.fleet.queue import TASK, Queue, celery_app
from tunery.sandbox.processes import AbortedError, ForkServerLostError
from tunery.workers.processes import WorkerProcesses
from tunery.workers.worker import Worker

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 1.0


class _ForgivingQoS(redis.QoS):  # type: ignore[misc]
    """Kombu holds on to a message whose acknowledgement fails, and then never takes another."""

    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)
        except RedisError:
            virtual.QoS.ack(self, delivery_tag)


def work(settings: Settings) -> int:
    """Until SIGTERM or Ctrl-C, after which it still ends and commits its slice."""
    if settings.redis_url is None:
        raise InvalidError(
            "set this to the URL of the Redis server that holds the queue. "
            "On one machine you need no worker, since tunery serve runs jobs itself",
            "TUNERY_REDIS_URL",
        )
    url = settings.redis_url.get_secret_value()
    app = celery_app(url, patient=True)
    redis.Channel.QoS = _ForgivingQoS
    with (
        contextlib.closing(WorkerProcesses(settings)) as processes,
        contextlib.closing(Store(settings)) as store,
    ):
        worker, queue = Worker(store, processes, settings), Queue(url, store.leases)
        busy, stopped = threading.Lock(), threading.Event()

        def advance(job_id: str, turn: int) -> None:
            with busy, _outlasting_the_store():
                worker.take_turn(job_id, turn)
                queue.send_next()

        def sweep() -> None:
            """An idle worker calls the jobs whose message or worker was lost."""
            while not stopped.wait(SWEEP_SECONDS):
                if busy.acquire(blocking=False):
                    try:
                        with _outlasting_the_store():
                            worker.tidy()
                            queue.send_next()
                    finally:
                        busy.release()

        app.task(advance, name=TASK)
        threading.Thread(target=sweep, name="sweeper", daemon=True).start()
        reporter = threading.Thread(target=worker.keep_reporting, name="reporter", daemon=True)
        reporter.start()
        logger.info("worker %s is ready", worker.name)
        # A process of the default pool may not start others, and a slice needs many.
        consumer = app.Worker(
            pool="solo",
            concurrency=1,
            hostname=f"tunery@{worker.name}",
            loglevel="WARNING",
            quiet=True,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        # Celery gives Ctrl-C the exit status of a failure.
        asked_to_stop = threading.Event()
        signals.worker_shutting_down.connect(lambda **_: asked_to_stop.set(), weak=False)
        try:
            consumer.start()
        finally:
            stopped.set()
            worker.stop()
            reporter.join()
        return 0 if asked_to_stop.is_set() else int(consumer.exitcode or 0)


@contextlib.contextmanager
def _outlasting_the_store() -> Iterator[None]:
    try:
        yield
    except OperationalError as error:
        logger.warning("the store does not answer: %s", summary_of(error.orig or error, 200))
    except (AbortedError, ForkServerLostError):
        pass  # the worker is stopping, or its next slice starts the processes again
