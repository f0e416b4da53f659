"""Stands in for nvcc: its output is what the stand-in driver can run.

Its first argument is a folder in which it keeps each build, since tests repeat many.
"""

import hashlib
import os
import shutil
import sys
from pathlib import Path

if "--list-gpu-code" in sys.argv:
    print("sm_80 sm_90")
else:
    source, output = Path(sys.argv[-1]).read_text(), Path(sys.argv[sys.argv.index("-o") + 1])
    kept = Path(sys.argv[1], hashlib.sha256(source.encode()).hexdigest())
    if kept.exists():
        shutil.copy(kept, output)
    else:
        from tunery.backends.cuda.emulator.translation import build

        build(source, output)
        Path(shutil.copy(output, f"{kept}.{os.getpid()}")).replace(kept)
