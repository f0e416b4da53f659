"""An XGBoost model that orders the candidates of one workload by speed.

It predicts a candidate's speed as a fraction of the best for the same workload, with 0 for a
failure. Its inputs are TVM's features of each store, scaled to the workload's size, the rule's
description of its knobs, and the machine. A feature that was not stored counts as missing.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tunery.core.roofs import Roof
from tunery.cost_model.feature_names import FEATURE_NAMES
from tunery.workloads.tensors import Array

# Stored features and models of another version are left out of training and prediction.
FEATURE_VERSION = 2

BOOSTING_ROUNDS = 40
# An example weighs this plus its speed: the order of the slow ones matters less.
LEAST_WEIGHT = 0.2
PARAMETERS = {
    # The label is the speed over the workload's best. A pairwise loss ranks new workloads worse,
    # since it takes a difference within timing's noise as seriously as any other.
    "objective": "reg:squarederror",
    "eta": 0.08,
    "max_depth": 5,
    "min_child_weight": 2,
    "subsample": 0.8,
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
    weight: float = 1.0


def with_roof(features: Array, roof: Roof | None) -> Array:
    """All of `FEATURE_NAMES`. Those that an earlier release did not store count as missing."""
    whole = np.full(len(FEATURE_NAMES), np.nan, np.float32)
    whole[: len(features)] = features
    if roof and (peak := roof.peaks.get("float32")) and roof.bandwidths:
        threads = whole[FEATURE_NAMES.index("Machine: threads")]
        whole[-2:] = peak / threads, peak / min(roof.bandwidths.values())
    return whole


class Ranker:
    """XGBoost is imported on first use: reading the store does not need it."""

    def __init__(self, booster: Any) -> None:
        self._booster = booster

    @classmethod
    def train(
        cls, examples: Sequence[Example], base: Self | None = None, rounds: int = BOOSTING_ROUNDS
    ) -> Self | None:
        """Add trees to a copy of `base`, which is the answer if no two examples compare."""
        groups: dict[tuple[int, ...], list[Example]] = {}
        for example in examples:
            groups.setdefault(example.group, []).append(example)
        usable = [group for group in groups.values() if len({e.latency_s for e in group}) > 1]
        if not usable:
            return base
        import xgboost

        rows = [example for group in usable for example in group]
        speeds = np.concatenate([_speeds(group) for group in usable])
        data = xgboost.DMatrix(
            np.stack([with_roof(example.features, None) for example in rows]),
            label=speeds,
            weight=(speeds + LEAST_WEIGHT) * [example.weight for example in rows],
            nthread=1,
        )
        return cls(xgboost.train(PARAMETERS, data, rounds, xgb_model=base and base._booster))

    @classmethod
    @functools.cache
    def pretrained(cls, kind: str) -> Self | None:
        """The model that ships for a device kind, made by `tunery.pretraining`."""
        path = pretrained_path(kind)
        return cls.from_bytes(path.read_bytes()) if path.exists() else None

    @classmethod
    def from_bytes(cls, saved: bytes) -> Self:
        import xgboost

        return cls(xgboost.Booster({"nthread": 1}, model_file=bytearray(saved)))

    def to_bytes(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))

    def scores(self, features: Sequence[Array]) -> list[float]:
        """Higher is faster."""
        known = np.stack([with_roof(each, None) for each in features])
        # A model that an earlier release stored knows only the first of them.
        return list(
            map(float, self._booster.inplace_predict(known[:, : self._booster.num_features()]))
        )

    def importance(self) -> dict[str, float]:
        """Each feature's share of the gain over all splits, the largest first."""
        gains = self._booster.get_score(importance_type="total_gain")
        whole, shares = sum(gains.values()), Counter[str]()
        for place, gain in gains.items():
            shares[FEATURE_NAMES[int(place.removeprefix("f"))]] += gain / whole
        return dict(shares.most_common())

    def rank_correlation(self, group: Sequence[Example]) -> float:
        """Spearman's, between the predicted and the measured speeds of one workload."""
        from scipy.stats import spearmanr

        scores = self.scores([example.features for example in group])
        return float(spearmanr(scores, _speeds(group)).statistic)


def pretrained_path(kind: str) -> Path:
    return Path(__file__).with_name("pretrained") / f"{kind}-{FEATURE_VERSION}.ubj"


def _speeds(group: Sequence[Example]) -> Array:
    speeds = np.array([1 / example.latency_s if example.latency_s else 0 for example in group])
    return np.asarray(speeds / speeds.max())
