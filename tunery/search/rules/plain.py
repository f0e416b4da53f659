from tunery.search.analysis import Schedule
from tunery.search.candidates import Knobs
from tunery.search.rules.base import KnobRule, Task


class Plain(KnobRule):
    """The function as it was written, so that every valid workload ends with a result."""

    name = "plain"
    last_resort = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.choices = {}

    def guesses(self) -> list[Knobs]:
        return [{}]

    def apply(self, knobs: Knobs) -> Schedule:
        return self.task.new_schedule()
