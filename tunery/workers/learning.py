"""Keeping a task's cost model trained as results arrive."""

from tunery.cost_model.ranker import Ranker
from tunery.db.trials import TaskKey, Trials
from tunery.search.strategy import Scorer

# Training time is bounded by using only the latest trials.
OWN_EXAMPLES = 600
OTHER_EXAMPLES = 900
# Retrain once the task's trials have grown by this factor.
GROWTH = 1.1


class Learner:
    def __init__(self, trials: Trials, kind: str, task: TaskKey) -> None:
        self._trials = trials
        self._kind = kind
        self._task = task
        self._ranker: Ranker | None = None
        self._trained_on = 0

    def scorer(self, trial_count: int) -> Scorer | None:
        if trial_count > GROWTH * self._trained_on:
            self.retrain(trial_count)
        elif self._ranker is None and (saved := self._trials.cost_model(self._kind)):
            self._ranker = Ranker.from_bytes(saved)
        return self._ranker.scores if self._ranker else None

    def retrain(self, trial_count: int) -> None:
        if trial_count == self._trained_on:
            return
        examples = self._trials.examples(self._kind, self._task, OWN_EXAMPLES, OTHER_EXAMPLES)
        self._trained_on = trial_count
        if ranker := Ranker.train(examples):
            self._ranker = ranker
            self._trials.save_cost_model(self._kind, ranker.to_bytes(), len(examples))
