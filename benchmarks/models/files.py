"""Each case's ONNX file, which is downloaded, exported or quantised when it is first needed."""

import subprocess
import sys
from pathlib import Path

from benchmarks.models.quantisers import QUANTISERS
from benchmarks.models.suite import EXPORTS, Case

MAKE_MODELS = Path(__file__).parents[2] / "examples" / "make_models.py"


def model_file(case: Case, folder: Path) -> Path:
    if not (model := folder / f"{case.model}.onnx").exists():
        command = [sys.executable, MAKE_MODELS, case.model]
        if (export := Path(case.model).parent.name) in EXPORTS:
            name, task = EXPORTS[export]
            command = ["optimum-cli", "export", "onnx", "-m", name, "--task", task]
            command.append(Path(case.model).parent)
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    if not case.quantiser:
        return model
    if not (quantised := model.with_stem(case.quantiser)).exists():
        QUANTISERS[case.quantiser](model, quantised)
    return quantised
