"""The machine code in an hsaco."""

import re
import subprocess
import tempfile


def instructions(hsaco: bytes) -> list[str]:
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(hsaco)
        file.flush()
        listing = subprocess.check_output(["llvm-objdump-22", "-d", file.name], text=True)
    return re.findall(r"^\t(\S.*?) *//", listing, re.MULTILINE)
