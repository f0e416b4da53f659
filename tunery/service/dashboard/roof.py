"""A device's roof: what it reaches on one product and on one stream, as ordinary jobs time them."""

from typing import Any

from pydantic import BaseModel

from tunery.db.record_search import RecordSearch, Shelf
from tunery.workloads.catalog import parse_workload
from tunery.workloads.operator import Operator

PRODUCT_DTYPES = ("float16", "float32", "float64", "int8")
# Large enough to keep every unit busy, and for the stream to overflow the last cache.
SIDE = {"cpu": 768, "gpu": 4096}
STREAM_ELEMENTS = {"cpu": 1 << 24, "gpu": 1 << 26}


class Probe(BaseModel):
    title: str
    workload: dict[str, Any]
    rate: float | None  # GFLOP/s or GB/s, once it has been timed


class Roof(BaseModel):
    dtype: str
    peak: Probe
    bandwidth: Probe


def roof_of(search: RecordSearch, shelf: Shelf, dtype: str | None) -> Roof:
    def probe(workload: dict[str, Any], in_bytes: bool) -> Probe:
        operator = parse_workload(workload)
        assert isinstance(operator, Operator)
        work = sum(each.nbytes for each in operator.tensors()) if in_bytes else operator.flops()
        seconds = search.latency_of(operator, shelf.setup)
        return Probe(
            title=operator.title(), workload=workload, rate=seconds and work / seconds / 1e9
        )

    size = "gpu" if shelf.kind in ("cuda", "rocm") else "cpu"
    dtype = dtype if dtype in PRODUCT_DTYPES else "float32"
    product = {"op": "matmul", "dtype": dtype, **dict.fromkeys("mnk", SIDE[size])}
    stream = {"op": "elementwise", "shape": [STREAM_ELEMENTS[size]]}
    peak = probe(product, in_bytes=False)
    if peak.rate:
        peak.rate = max(peak.rate, search.top_gflops(shelf.setup, dtype))
    return Roof(dtype=dtype, peak=peak, bandwidth=probe(stream, in_bytes=True))
