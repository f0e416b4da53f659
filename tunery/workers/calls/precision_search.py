"""The search for a model's precisions, from its files to what a job stores."""

import hashlib
import json
import math
import tempfile
import time
from pathlib import Path

import tvm
from tvm.target import codegen

from tunery.compiler.check.bound import example_digest
from tunery.compiler.check.inputs import read_examples
from tunery.compiler.check.onnx_source import OnnxSource, digest_of
from tunery.compiler.precision.forms import BFLOAT16, BLOCKS, INT8
from tunery.core.errors import InvalidError, summary_of
from tunery.core.problems import validated
from tunery.core.results import Timing
from tunery.logs.log import Log
from tunery.models.onnx_files import read_onnx
from tunery.models.options import ModelOptions
from tunery.models.source_files import SourceFile
from tunery.precision import search
from tunery.workloads.model import Precision
from tunery.workloads.tir_json import TVM_VERSION

# The search holds the weights in every precision, in one protobuf message.
MOST_WEIGHTS = 250_000_000
# The first release of ONNX Runtime that runs blocks of 8 bits on every CPU.
BLOCKS_RELEASE = 1, 23


def choose(
    file: SourceFile, name: str, options: ModelOptions, target: str, threads: int, seconds: float
) -> Precision:
    """`target` is one that this CPU can run."""
    assert options.max_error is not None
    start, model = time.monotonic(), read_onnx(file.path, name, file.is_local)
    if (count := sum(math.prod(each.dims) for each in model.graph.initializer)) > MOST_WEIGHTS:
        cause = f"precision is searched for up to {MOST_WEIGHTS:,} weights, and it has {count:,}"
        raise InvalidError(cause, name)
    source = OnnxSource(model, file.dims)
    given = read_examples(options.inputs, source.signature, source.ranges())
    digests = [example_digest(arrays) for _, arrays in given]
    for place, digest in enumerate(digests):
        if (first := digests.index(digest)) < place:
            raise InvalidError(
                f"files {first + 1} and {place + 1} hold the same example, and one that "
                "calibrates cannot judge the error too",
                "inputs",
            )
    names = [spec.name for spec in source.signature(given[0][0])]
    examples = [dict(zip(names, arrays, strict=True)) for _, arrays in given]
    identity = hashlib.sha256(json.dumps([digest_of(model), digests]).encode()).hexdigest()
    with tempfile.TemporaryDirectory() as folder:
        log = Log(TVM_VERSION, json.loads(target), None, threads, Timing.NONE, [], strict=False)
        for each, content in log.records_files().items():
            Path(folder, each).write_text(content)
        limits = options.max_error, _usable(target, source), Path(folder), threads, seconds
        try:
            choices = search.choose(model, examples, *limits)
        except Exception as error:  # ONNX Runtime's have no base class of their own
            raise InvalidError(
                f"its precisions cannot be chosen: {summary_of(error)}", name
            ) from None
    found = {"max_error": options.max_error, "choices": choices, "identity": identity}
    found["calibrated_on"] = [digests[place] for place in search.calibrating(len(digests))]
    return validated(Precision, found | {"seconds": time.monotonic() - start})


def _usable(target: str, source: OnnxSource) -> list[str]:
    features = codegen.llvm_get_cpu_features(tvm.target.Target(json.loads(target)))
    release = tuple(map(int, source.runner_name.split()[-1].split(".")[:2]))
    blocks = [name for name, (bits, _) in BLOCKS.items() if bits == 4 or release >= BLOCKS_RELEASE]
    return [INT8, *blocks, *[BFLOAT16] * ("avx512bf16" in set(map(str, features)))]
