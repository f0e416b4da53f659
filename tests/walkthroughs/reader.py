"""Follows a page of the docs as its reader would, one fenced block after another."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

from tests.fleet.servers import Part
from tests.support import PATIENCE_SECONDS, environment

DOCS = Path(__file__).parents[2] / "docs"
WITHOUT_TUNERY = "import sys; sys.modules['tunery'] = sys.modules['torch'] = None\n"


class Reader(contextlib.ExitStack):
    """`changes` maps texts in the blocks to their substitutes. `variables` is the environment."""

    def __init__(self, page, folder, changes):
        super().__init__()
        tokens = MarkdownIt().parse((DOCS / page).read_text())
        self._blocks = [token for token in tokens if token.type == "fence"]
        self.folder, self.changes, self.variables = folder, changes, {}
        self._unused = set(changes)

    def __exit__(self, error, *rest):
        super().__exit__(error, *rest)
        if not error:
            assert not self._blocks, f"this block was not run: {self._blocks[0].content}"
            # A budget that is no longer replaced would slow the test down without failing it.
            assert not self._unused, f"the page no longer has {self._unused}"

    def take(self, language):
        block = self._blocks.pop(0)
        assert block.info == language, block.content
        pattern = "|".join(map(re.escape, self.changes))
        self._unused -= set(re.findall(pattern, block.content))
        return re.sub(pattern, lambda old: str(self.changes[old[0]]), block.content)

    def shell(self):
        return self._run("bash", "-euo", "pipefail", "-c", self.take("sh"))

    def python(self, before="", after=""):
        return self._run(sys.executable, "-c", before + self.take("python") + after)

    def start(self, *ready):
        """Gives each line of the block its own terminal, and waits until each says its `ready`."""
        parts = []
        for line, words in zip(self.take("sh").splitlines(), ready, strict=True):
            # With exec, the signal that stops the part reaches it and not its shell.
            command = ["bash", "-c", re.sub(r"\btunery ", "exec tunery ", line)]
            # Tests that run in the background ignore Ctrl-C, and their children would too.
            command = ["env", "--default-signal=INT", *command]
            output = self.folder / f"terminal-{len(parts)}.txt"
            part = Part(command, output, words, **self._place())
            parts.append(self.enter_context(contextlib.closing(part)))
        return [part.await_ready() for part in parts]

    def sees(self, output):
        """The block's lines must be in the output, in order. An ellipsis stands for any text."""
        lines = iter(output.splitlines())
        for shown in self.take("text").splitlines():
            pattern = ".+".join(map(re.escape, shown.split("…")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"{shown}\n\n{output}"

    def _place(self):
        variables = environment(self.folder / "home", **self.variables)
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
        return {"cwd": self.folder, "env": variables}

    def _run(self, *command):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, timeout=PATIENCE_SECONDS, **streams, **self._place())
        assert done.returncode == 0 and not re.search(r"\w*Warning:", done.stdout), done.stdout
        return done.stdout
