"""Keeping a task's cost model trained as results arrive.

It is trained again whenever a workload's trials have grown by a tenth, by adding trees to the
shipped model if there is one. Each training draws up to 600 trials of that workload and 40 of each
of 24 others, so it does not slow down as the store grows. A device with no shipped model ranks by
the rules' own estimates until a workload has 12 trials, or the store 400.
"""

from dataclasses import replace

from tunery.backends.registry import HOST
from tunery.cost_model.accuracy import ordered_pairs
from tunery.cost_model.ranker import Ranker, with_roof
from tunery.db.best_trials import TaskKey
from tunery.db.store import Store
from tunery.measure.clocks import Phase, spent_on
from tunery.search.strategy import Scorer

# Each training draws this much afresh from the whole store, so its time does not grow with it.
OWN_EXAMPLES = 600
OTHER_TASKS = 24
EXAMPLES_PER_OTHER_TASK = 40
OTHER_WEIGHT = 0.3
# Retrain once the task's trials have grown by this factor.
GROWTH = 1.1
# Where no model ships, the rules' own order of guesses holds until one of these is reached.
FEWEST_OWN_TRIALS = 12
FEWEST_EXAMPLES = 400


def load_cost_model() -> None:
    """XGBoost takes a second to load, which TVM may be spending on another core."""
    Ranker.pretrained(HOST.kind)


class Learner:
    """What it learns is added to the pretrained model, and stored for the next job."""

    def __init__(self, store: Store, kind: str, task: TaskKey, guided: bool) -> None:
        self._trials, self._trainings = store.trials, store.trainings
        self._kind = kind
        self._task = task
        self._guided = guided
        self._ranker: Ranker | None = None
        self._trained_on = 0
        self._scoring_since: int | None = None  # the trials that there were when it began

    def scorer(self, trial_count: int) -> Scorer | None:
        if not self._guided or self._knows_too_little(trial_count):
            return None
        if trial_count > GROWTH * self._trained_on:
            self.retrain(trial_count)
        if self._scoring_since is None:
            self._scoring_since = trial_count
        if self._ranker is None:
            saved = self._trials.cost_model(self._kind)
            self._ranker = Ranker.from_bytes(saved) if saved else Ranker.pretrained(self._kind)
        ranker, roof = self._ranker, self._trials.roof(self._task.setup_id)
        if ranker is None:
            return None
        return lambda rows: ranker.scores([with_roof(row, roof) for row in rows])

    def _knows_too_little(self, trial_count: int) -> bool:
        return (
            trial_count < FEWEST_OWN_TRIALS
            and Ranker.pretrained(self._kind) is None
            and self._trials.cost_model_examples(self._kind) < FEWEST_EXAMPLES
        )

    @spent_on(Phase.SEARCH)
    def retrain(self, trial_count: int) -> None:
        if trial_count == self._trained_on or not self._guided:
            return
        self._trained_on = trial_count
        examples = self._trials.examples(self._task, OWN_EXAMPLES)
        for other in self._trials.measured_tasks(self._kind, OTHER_TASKS):
            if other != self._task:
                sample = self._trials.examples(other, EXAMPLES_PER_OTHER_TASK)
                examples += [replace(example, weight=OTHER_WEIGHT) for example in sample]
        if ranker := Ranker.train(examples, Ranker.pretrained(self._kind)):
            self._ranker = ranker
            self._trials.save_cost_model(
                self._kind, ranker.to_bytes(), len(examples), ranker.importance()
            )
            self._note_training(len(examples))

    def _note_training(self, examples: int) -> None:
        """The model before is judged on the trials that it scored, none of which it had seen."""
        since, self._scoring_since = self._scoring_since, None
        scored = [] if since is None else self._trials.predictions(self._task, since)
        self._trainings.add(self._kind, examples, ordered_pairs(scored))
