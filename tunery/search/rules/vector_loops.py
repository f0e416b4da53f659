from tunery.search.analysis import Schedule, stages_of
from tunery.search.candidates import Knobs
from tunery.search.fusion import inline_pointwise
from tunery.search.loops import PARALLEL_THRESHOLD, LoopStyle, schedule_stages
from tunery.search.rules.base import DeclinedError, KnobRule, Task


class VectorLoops(KnobRule):
    """Each stage on its own, over threads and vector lanes: for work bound by memory."""

    name = "vector_loops"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not any(stage.volume() > 1 for stage in stages_of(task.new_schedule())):
            raise DeclinedError("no block has a loop nest of its own to vectorise")
        self.choices = {
            "vectors": (1, 2, 4, 8),
            "rows": (1, 2, 4, 8, 10, 16),
            "explicit_vectors": (True, False),
            "parallel_threshold": tuple(int(PARALLEL_THRESHOLD * 4**step) for step in range(-1, 3)),
        }

    def guesses(self) -> list[Knobs]:
        usual = vars(LoopStyle())
        return [usual, usual | {"explicit_vectors": False, "rows": 8}]

    def apply(self, knobs: Knobs) -> Schedule:
        schedule = self.task.new_schedule()
        inline_pointwise(schedule)
        schedule_stages(schedule, self.task.cpu, LoopStyle(**knobs))
        return schedule
