"""The queue on Redis. A message only says which job is due: the store decides, and remembers."""

import logging

from celery import Celery
from kombu.exceptions import KombuError
from redis.exceptions import RedisError

from tunery.db.leases import Leases
from tunery.errors import InvalidError, summary_of

logger = logging.getLogger(__name__)

TASK = "tunery.advance"
QUEUE = "tunery"
TIMEOUT_SECONDS = 2


def celery_app(url: str, patient: bool) -> Celery:
    """A `patient` one waits for Redis for ever, and any other gives up at once."""
    if not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise InvalidError("give a URL such as redis://127.0.0.1:6379/0", "TUNERY_REDIS_URL")
    app = Celery("tunery", broker=url, set_as_current=False)
    retries = {"interval_start": 0.5, "interval_step": 0.5, "interval_max": 2}
    hurried = {"max_retries": 0, "socket_timeout": TIMEOUT_SECONDS}
    app.conf.update(
        accept_content=["json"],
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={"socket_connect_timeout": TIMEOUT_SECONDS}
        | (retries if patient else hurried),
        task_acks_late=True,
        task_default_queue=QUEUE,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_prefetch_multiplier=1,
        worker_redirect_stdouts=False,
    )
    return app


class Queue:
    def __init__(self, url: str, leases: Leases) -> None:
        self._app = celery_app(url, patient=False)
        self._leases = leases

    def send_next(self) -> None:
        """One message, for the job whose turn it is. If it is lost, that job falls due again."""
        if turn := self._leases.call_next():
            try:
                self._app.send_task(TASK, turn)
            except (KombuError, RedisError, OSError) as error:
                logger.warning("job %s: Redis did not take it: %s", turn[0], summary_of(error))
