"""A schedule as one vector of numbers. Runs in the build processes."""

import math
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule as ms

from tunery.tvm_compat import tune_context
from tunery.workloads.tensors import Array

# TVM's per-store vector starts with the logarithms of this many operation counts.
OPERATION_COUNTS = 14
FLOAT_COUNTS = 7


class FeatureExtractor:
    """Changing what this returns calls for a new `ranker.FEATURE_VERSION`."""

    def __init__(self, module: Any, target: Any) -> None:
        self._context = tune_context(module, target)
        self._extractor = ms.feature_extractor.PerStoreFeature()

    def features(self, schedule: Any, estimate: float) -> Array:
        """TVM's features of the busiest store, their maxima over the other stores, the number
        of stores, and the rule's own estimate."""
        [table] = self._extractor.extract_from(self._context, [ms.MeasureCandidate(schedule, [])])
        stores = table.numpy()
        if not len(stores):
            stores = np.zeros((1, stores.shape[1]))
        work = [(row[:FLOAT_COUNTS].max(), row[:OPERATION_COUNTS].max()) for row in stores]
        busiest = work.index(max(work))
        others = np.delete(stores, busiest, axis=0).max(axis=0, initial=0)
        summary = [len(stores), math.log2(min(estimate, 1e6))]
        return np.concatenate([stores[busiest], others, summary], dtype=np.float32)
