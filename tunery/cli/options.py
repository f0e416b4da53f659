"""The options and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="Use the Tunery server at this URL instead of this machine's database."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Top = Annotated[
    int,
    typer.Option(min=1, max=100, help="How many of each function's best kernels the log holds."),
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.npz",
        help="Compare the built model with your original on these inputs, saved by numpy.savez. "
        "Repeat the option for each example. Default: random inputs.",
    ),
]
JobId = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="The job's id, as listed by tunery jobs.", show_default=False
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        help="The device to tune for: cpu (the default), cuda, cuda:sm_90, rocm:gfx90a, "
        "a TVM target tag, or a TVM target as JSON."
    ),
]
Trials = Annotated[
    int | None,
    typer.Option(
        help="Stop after trying this many candidate kernels. "
        "With 0 trials, you get the best predicted schedule at once, untimed, "
        "unless an earlier job has stored a result."
    ),
]
Seconds = Annotated[
    float | None,
    typer.Option(
        help="Stop after this many seconds, which for a model include building and checking "
        "it. If you give neither this nor --trials, an operator gets 60 and a model 300."
    ),
]
Seed = Annotated[int | None, typer.Option(help="The random seed of the search.")]
Priority = Annotated[
    int | None,
    typer.Option(help="On a server, jobs with a higher priority run first. Default: 0."),
]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict",
        help="Do not use kernels that have larger rounding errors than usual, "
        "such as Winograd convolutions.",
    ),
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SIZE",
        help="Give a model's dynamic dimension a size (batch=1) or a range (seq=1..512). "
        "Repeat the option for each dimension.",
    ),
]
Retune = Annotated[
    bool,
    typer.Option(
        "--retune",
        help="Also tune those functions of a model for which an earlier job found a kernel. "
        "By default, such kernels are reused.",
    ),
]
MaxError = Annotated[
    float | None,
    typer.Option(
        help="Let an ONNX model's layers take lower precisions, while each output stays "
        "within this relative error, such as 0.05. It needs --inputs at least four times."
    ),
]
Check = Annotated[
    bool,
    typer.Option(
        help="After tuning a model, build it and compare its outputs and speed with your original."
    ),
]
