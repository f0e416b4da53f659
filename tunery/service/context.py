"""What routes are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from tunery.db.store import Store
from tunery.workers.errands import Errands


@dataclass(frozen=True)
class Service:
    store: Store
    job_queued: Callable[[], None]
    working: Callable[[], bool]
    errands: Errands


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Current = Annotated[Service, Depends(_service)]
