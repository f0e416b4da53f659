"""Runs the onnx package's node tests through the recipe, and fails if any is silently wrong.

Each test is imported and built as a user's model is, with a log that has no records, and run on
this CPU in a child process. With `--varying`, the sizes of its inputs are given as ranges. With
`--compile`, each test that ONNX Runtime passes is compiled for it, and must still pass.
"""

import enum
import gc
import json
import multiprocessing
import os
import random
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import onnx
import tvm
import typer
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.target import codegen

from benchmarks.compiled_nodes import run_compiled
from tunery.compiler.build import build_model
from tunery.compiler.dimensions import Dims
from tunery.compiler.onnx.tensors import UnsupportedError
from tunery.core.results import Timing
from tunery.custom_ops.sessions import session_of
from tunery.logs.folder import write_log
from tunery.logs.log import Log

PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in """
    BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64
    """.split()  # noqa: SIM905
}
REQUIRED_SHARE = 0.8

# The inputs that decide an output's shape, by their names in the standard. Models hold them as
# constants, and the tests pass them at run time.
SHAPE_INPUTS = {
    "AffineGrid": "size",
    "CenterCropPad": "shape",
    "Col2Im": "image_shape block_shape",
    "ConstantOfShape": "input",
    "DFT": "dft_length axis",
    "Expand": "shape",
    "MaxUnpool": "output_shape",
    "OneHot": "depth",
    "Pad": "pads axes",
    "Range": "start limit delta",
    "Reduce.*|Squeeze|Unsqueeze": "axes",
    "Reshape": "shape",
    "Resize|Upsample": "roi scales sizes",
    "Slice": "starts ends axes steps",
    "Split|SplitToSequence": "split",
    "STFT": "frame_step frame_length",
    "Tile": "repeats",
    "TopK": "K",
    "(Blackman|Hamming|Hann)Window": "size",
    "Loop": "M cond",
}


class Verdict(enum.StrEnum):
    RIGHT = "right"
    # A test's expansion into other operators may round so that it cannot give the test's value.
    AS_EVALUATOR = "as onnx's own evaluator"
    REFUSED = "refused"
    FAILED = "other errors"
    WRONG = "silently wrong"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class Result(NamedTuple):
    is_plain: bool
    as_given: Outcome
    with_constants: Outcome


def write_empty_log(folder: Path) -> Path:
    target = {
        "kind": "llvm",
        "mtriple": str(codegen.llvm_get_system_triple()),
        "mcpu": str(codegen.llvm_get_system_cpu()),
        "num-cores": 1,
    }
    log = Log(tvm.__version__, target, None, 1, Timing.NONE, [])
    write_log(folder, log.files())
    return folder


def _with_ranges(model: Any, inputs: dict[str, Any], ranges: dict[int, str]) -> tuple[Any, Dims]:
    """Equal extents become one dimension, since most operators need some to be equal."""
    varying, dims = onnx.ModelProto(), {}
    varying.CopyFrom(model)
    for value in (each for each in varying.graph.input if each.name in inputs):
        for place, axis in enumerate(value.type.tensor_type.shape.dim):
            axis.dim_value = extent = inputs[value.name].shape[place]
            if extent in ranges:
                axis.dim_param, dims[f"n{extent}"] = f"n{extent}", ranges[extent]
    return varying, dims


def _most_varying(model: Any, inputs: dict[str, Any]) -> tuple[Any, Dims]:
    """Give a range to each extent above 1 that the importer lets vary. Raises if none can."""
    ranges: dict[int, str] = {}
    refusal: Exception = UnsupportedError("the inputs have no extent above 1")
    extents = {n for x in inputs.values() for n in getattr(x, "shape", ()) if n > 1}
    for extent in sorted(extents):
        for low in dict.fromkeys([max(extent - 2, 2), extent]):
            wider = ranges | {extent: f"{low}..{extent + 3}"}
            varying, dims = _with_ranges(model, inputs, wider)
            try:
                build_model.load_onnx(varying, _fixed_dims(varying, inputs) | dict(dims))
            except UnsupportedError as error:
                refusal = error
            else:
                ranges = wider
                break
    if not ranges:
        raise refusal
    return _with_ranges(model, inputs, ranges)


def _fixed_dims(model: Any, inputs: dict[str, Any]) -> dict[str, int | str]:
    return {
        axis.dim_param or f"{value.name}:{place}": inputs[value.name].shape[place]
        for value in model.graph.input
        if value.name in inputs
        for place, axis in enumerate(value.type.tensor_type.shape.dim)
        if axis.dim_value <= 0
    }


def run_model(model: Any, inputs: dict[str, Any], log: Path, varying: bool = False) -> list[Any]:
    """Build an ONNX model as its user would, and give its outputs."""
    model, ranges = _most_varying(model, inputs) if varying else (model, {})
    dims = _fixed_dims(model, inputs) | dict(ranges)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the log covers")
        built = build_model.build(build_model.load_onnx(model, dims), log, check=False)
    machine = relax.VirtualMachine(built.executable, tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    return _arrays(result if len(model.graph.output) > 1 else [result])


def _arrays(value: Any) -> Any:
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if value is None or isinstance(value, np.ndarray):
        return value
    return np.asarray(value) if np.isscalar(value) else [_arrays(item) for item in value]


def difference(got: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """How two lists of tensors differ. Integers must be equal, and so must NaN and infinities."""
    if isinstance(expected, list):
        if not isinstance(got, list) or len(got) != len(expected):
            return f"expected a list of {len(expected)}"
        pairs = enumerate(zip(got, expected, strict=True))
        found = ((place, difference(*pair, rtol, atol)) for place, pair in pairs)
        return next((f"output {place}: {text}" for place, text in found if text), None)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":
        same = got == expected
    elif expected.dtype.kind in "OU":
        same = got.astype(str) == expected.astype(str)
    else:
        # onnx's own runner allows bfloat16 two units in the last place.
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        got, expected = got.astype("float64"), expected.astype("float64")
        same = np.isclose(got, expected, rtol, atol, equal_nan=True)
    if same.all():
        return None
    return f"{(~same).sum()} of {same.size} differ: {got[~same][:3]}, not {expected[~same][:3]}"


def _judge_compiled(case: Any, log: Path) -> Outcome:
    """What ONNX Runtime does not pass counts as refused."""
    is_compiled = False
    for given, expected in case.data_sets:
        inputs = dict(zip((x.name for x in case.model.graph.input), _arrays(given), strict=True))
        wanted = _arrays(expected), case.rtol, case.atol
        try:
            if difference(session_of(case.model).run(None, inputs), *wanted):
                return Outcome(Verdict.REFUSED, "ONNX Runtime gives another result")
        except Exception as error:
            return Outcome(Verdict.REFUSED, str(error)[:100])
        try:
            got, is_compiled = run_compiled(
                case.model, inputs, _fixed_dims(case.model, inputs), log
            )
        except Exception as error:
            return Outcome(Verdict.FAILED, f"{type(error).__name__}: {str(error).strip()[:300]}")
        if text := difference(got, *wanted):
            return Outcome(Verdict.WRONG, text)
    return Outcome(Verdict.RIGHT, "compiled" * is_compiled)


def _judge(case: Any, bound: set[str], log: Path, varying: bool = False) -> Outcome:
    for given, expected in case.data_sets:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        inputs = dict(zip((value.name for value in model.graph.input), _arrays(given), strict=True))
        model.graph.initializer.extend(numpy_helper.from_array(inputs.pop(n), n) for n in bound)
        try:
            got = run_model(model, inputs, log, varying)
        except UnsupportedError as error:
            return Outcome(Verdict.REFUSED, str(error))
        except Exception as error:
            return Outcome(Verdict.FAILED, f"{type(error).__name__}: {str(error).strip()[:300]}")
        if text := difference(got, _arrays(expected), case.rtol, case.atol):
            is_excused = "_expanded" in case.name and _evaluator_agrees(case, model, inputs, got)
            return Outcome(Verdict.AS_EVALUATOR if is_excused else Verdict.WRONG, text)
    return Outcome(Verdict.RIGHT)


def _evaluator_agrees(case: Any, model: Any, inputs: dict[str, Any], got: list[Any]) -> bool:
    evaluated = _arrays(ReferenceEvaluator(model).run(None, inputs))
    return difference(got, evaluated, case.rtol, case.atol) is None


def _in_child(seconds: float, judge: Callable[..., Outcome], *arguments: Any) -> Outcome:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(judge(*arguments)))
    child.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            return Outcome(Verdict.FAILED, f"took over {seconds:g} s")
        return reader.recv()
    except EOFError:
        child.join()
        return Outcome(Verdict.FAILED, f"crashed with exit code {child.exitcode}")
    finally:
        child.kill()
        child.join()
        reader.close()


def _is_plain(case: Any) -> bool:
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(value.type.tensor_type.elem_type in PLAIN_TYPES for value in values)


def _shape_inputs(case: Any) -> set[str]:
    node, names = case.model.graph.node[0], {value.name for value in case.model.graph.input}
    for pattern, formal in SHAPE_INPUTS.items():
        if re.fullmatch(pattern, node.op_type):
            schema = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version)
            pairs = zip(node.input, schema.inputs, strict=False)
            return {name for name, declared in pairs if declared.name in formal.split()} & names
    return set()


def _run(case: Any, original: Any, log: Path, seconds: float, varying: bool) -> Result:
    """`original` is the test of one node, of which `case` may be the expansion."""
    first = second = _in_child(seconds, _judge, case, set(), log, varying)
    if (varying or first.verdict == Verdict.REFUSED) and (bound := _shape_inputs(original)):
        second = _in_child(seconds, _judge, case, bound, log, varying)
    return Result(_is_plain(case), first, second)


def _read(path: Path) -> dict[str, Result]:
    results = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        name, is_plain, *outcomes = json.loads(line)
        results[name] = Result(is_plain, *(Outcome(Verdict(v), text) for v, text in outcomes))
    return results


def _print_table(results: list[Result]) -> None:
    typer.echo(f"\n| Tests | Inputs that decide shapes | All | {' | '.join(Verdict)} |")
    typer.echo("|---" * (3 + len(Verdict)) + "|")
    for title, chosen in ("all", results), ("plain numeric", [r for r in results if r.is_plain]):
        for how, field in ("as given", "as_given"), ("as constants", "with_constants"):
            counts = Counter(getattr(result, field).verdict for result in chosen)
            cells = [str(counts[verdict]) for verdict in Verdict]
            cells[0] += f" ({counts[Verdict.RIGHT] / max(len(chosen), 1):.1%})"
            typer.echo(f"| {title} | {how} | {len(chosen)} | {' | '.join(cells)} |")
    typer.echo("\nRandom operators cannot be compared, and are refused.")


def main(
    pattern: Annotated[str, typer.Argument(help="Run the tests whose names match this.")] = "",
    sample: Annotated[int, typer.Option(help="Run only this many, chosen by the seed.")] = 0,
    seed: int = 0,
    skip_passed: Annotated[bool, typer.Option(help="Keep the passes in the results file.")] = False,
    varying: Annotated[bool, typer.Option(help="Give the inputs' sizes as ranges.")] = False,
    compile: Annotated[bool, typer.Option(help="Run them inside ONNX Runtime.")] = False,
    each_operator: Annotated[bool, typer.Option(help="Run one test of each operator.")] = False,
    results: Path | None = None,
    seconds: Annotated[float, typer.Option(help="The time limit of a test.")] = 120,
) -> None:
    os.environ["TVM_NUM_THREADS"] = "1"
    with warnings.catch_warnings(action="ignore"):
        cases = {case.name: case for case in collect_testcases()}
    names = sorted(name for name in cases if re.search(pattern, name))
    if not names:
        raise typer.BadParameter(f"no test's name matches {pattern}")
    if each_operator:
        plain = [n for n in names if "_expanded" not in n and _is_plain(cases[n])]
        random.Random(seed).shuffle(plain)
        names = sorted({cases[n].model.graph.node[-1].op_type: n for n in plain}.values())
    results = results or Path(
        f"build/bench/node_tests{'_varying' * varying}{'_ort' * compile}.jsonl"
    )
    if 0 < sample < len(names):
        names = sorted(random.Random(seed).sample(names, sample))
    earlier, found = _read(results) if skip_passed else {}, []
    results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, results.open("a", buffering=1) as file:
        log = write_empty_log(Path(folder))
        # What the first build loads and sets up is then there in every child.
        _judge(cases["test_gemm_default_vector_bias"], set(), log)
        gc.freeze()
        for name in names:
            result = earlier.get(name)
            if not result or result.with_constants.verdict != Verdict.RIGHT:
                original = cases.get(name.partition("_expanded")[0], cases[name])
                if compile:
                    outcome = _in_child(seconds, _judge_compiled, cases[name], log)
                    result = Result(_is_plain(cases[name]), outcome, outcome)
                else:
                    result = _run(cases[name], original, log, seconds, varying)
                file.write(json.dumps([name, *result]) + "\n")
            if result.with_constants.verdict != Verdict.RIGHT:
                typer.echo(f"{name}: {': '.join(result.with_constants)}")
            found.append(result)
    _print_table(found)
    right = [result.with_constants.verdict == Verdict.RIGHT for result in found if result.is_plain]
    is_whole = len(names) == len(cases) and not varying and not compile
    too_few = is_whole and sum(right) < REQUIRED_SHARE * len(right)
    wrong = any(Verdict.WRONG in (r.as_given.verdict, r.with_constants.verdict) for r in found)
    raise typer.Exit(int(wrong or too_few))


if __name__ == "__main__":
    typer.run(main)
