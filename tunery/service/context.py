"""What routes are given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import anyio
from fastapi import Depends, Request

from tunery.db.store import Store
from tunery.workers.admission import Admission
from tunery.workers.tvm_tasks import TvmTasks

Result = TypeVar("Result")

# More would only fight over the interpreter's lock, and answer fewer requests a second.
LOOK_UP_THREADS = 2


@dataclass(frozen=True)
class Service:
    store: Store
    job_queued: Callable[[], None]
    working: Callable[[], bool]
    tvm_tasks: TvmTasks
    admission: Admission
    _look_ups: anyio.CapacityLimiter = field(
        default_factory=lambda: anyio.CapacityLimiter(LOOK_UP_THREADS)
    )

    async def look_up(self, query: Callable[[], Result]) -> Result:
        """For the quick reads that many clients poll."""
        return await anyio.to_thread.run_sync(query, limiter=self._look_ups)


async def _service(request: Request) -> Service:
    """FastAPI would give a plain function a thread of its own."""
    service: Service = request.app.state.service
    return service


Current = Annotated[Service, Depends(_service)]
