"""The measurers that a worker did not start itself."""

import logging

from tunery.settings import Settings
from tunery.workers.measurers import directory
from tunery.workers.measurers.client import AttachedMeasurer, MeasurerError, MeasurerLostError
from tunery.workers.messages import Address, DeviceInfo
from tunery.workers.processes import WarmParent

logger = logging.getLogger(__name__)


class Attached:
    def __init__(self, parent: WarmParent, settings: Settings) -> None:
        self._parent = parent
        self._settings = settings
        self._measurers: dict[Address, AttachedMeasurer] = {}
        self._offered: set[Address] = set()

    def has_newcomer(self) -> bool:
        """Whether one has come up that the jobs now waiting were not offered."""
        now = set(self._reachable())
        new, self._offered = now - self._offered, now
        return bool(new)

    def _reachable(self) -> list[Address]:
        settings = self._settings
        key = settings.measurer_key.get_secret_value().strip() if settings.measurer_key else ""
        listed = [Address(host, port, key) for host, port in settings.measurers]
        return list(filter(directory.is_reachable, [*directory.announced(settings.home), *listed]))

    def devices(self) -> list[DeviceInfo]:
        """Each is asked afresh: another GPU may have taken over an address."""
        self._measurers.clear()
        reachable = self._reachable()
        self._offered &= set(reachable)
        for address in reachable:
            measurer = AttachedMeasurer(self._parent, address)
            try:
                measurer.device  # noqa: B018 (asks, and keeps the answer)
                self._measurers[address] = measurer
            except (MeasurerError, MeasurerLostError) as error:
                cause = (
                    "its key is another" if "cannot find server" in str(error).lower() else error
                )
                logger.warning("%s:%d is of no use as a measurer: %s", *address[:2], cause)
            finally:
                measurer.release()
        return [measurer.device for measurer in self._measurers.values()]

    def measurer_of(self, device: DeviceInfo) -> AttachedMeasurer:
        return next(measurer for measurer in self._measurers.values() if measurer.device == device)
