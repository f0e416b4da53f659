"""An XGBoost model that orders the candidates of one workload by speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tunery.workloads.tensors import Array

# Stored features and models of another version are left out of training and prediction.
FEATURE_VERSION = 2

BOOSTING_ROUNDS = 40
PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "eta": 0.25,
    "max_depth": 5,
    "min_child_weight": 0.01,
    "max_bin": 32,
    "colsample_bytree": 0.5,
    # The sets are small, and idle OpenMP threads would spin beside the next timing.
    "nthread": 1,
    "seed": 0,
}


@dataclass(frozen=True)
class Example:
    group: tuple[int, ...]  # latencies compare only within a group: one workload on one device
    features: Array
    latency_s: float | None  # None for a failed candidate, which ranks below all others


class Ranker:
    """XGBoost is imported on first use: a job's first round does not need it."""

    def __init__(self, booster: Any) -> None:
        self._booster = booster

    @classmethod
    def train(cls, examples: Sequence[Example]) -> Self | None:
        """None if no two examples can be compared."""
        groups: dict[tuple[int, ...], list[Example]] = {}
        for example in examples:
            groups.setdefault(example.group, []).append(example)
        usable = [group for group in groups.values() if len({e.latency_s for e in group}) > 1]
        if not usable:
            return None
        import xgboost

        data = xgboost.DMatrix(
            np.stack([example.features for group in usable for example in group]),
            label=np.concatenate([_speeds(group) for group in usable]),
            group=[len(group) for group in usable],
            nthread=1,
        )
        return cls(xgboost.train(PARAMETERS, data, BOOSTING_ROUNDS))

    @classmethod
    def from_bytes(cls, saved: bytes) -> Self:
        import xgboost

        return cls(xgboost.Booster({"nthread": 1}, model_file=bytearray(saved)))

    def to_bytes(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))

    def scores(self, features: Sequence[Array]) -> list[float]:
        """Higher is faster."""
        return [float(score) for score in self._booster.inplace_predict(np.stack(features))]


def _speeds(group: Sequence[Example]) -> Array:
    speeds = np.array([1 / example.latency_s if example.latency_s else 0 for example in group])
    return np.asarray(speeds / speeds.max())
