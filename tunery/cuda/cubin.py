"""From CUDA source to machine code."""

import re
from typing import Any

from tvm.support import nvcc

from tunery.cuda import toolkit


def compile_cubin(source: str, target: Any) -> bytes:
    """With the options that the user's own TVM will give nvcc."""
    toolkit.prepare_environment()
    try:
        with target:
            return bytes(nvcc.compile_cuda(source, "cubin", compiler="nvcc"))
    except RuntimeError as failure:
        output = str(failure).rpartition("Compilation error:")[2]
        error = re.search(r"(error|fatal).*", output)
        raise RuntimeError(f"nvcc: {error[0] if error else output}") from None
