"""What an import did, as users see it."""

from pydantic import BaseModel, Field

LINES_SHOWN = 10


class ImportedWorkload(BaseModel):
    line: int = Field(description="Its line in database_workload.json.")
    title: str
    added: int
    known: int = Field(description="Records that give a program which is stored already.")
    job_id: str | None = Field(description="The finished job that holds them; null if none is new.")


class LineProblem(BaseModel):
    file: str
    lines: list[int] = Field(description="Counted from 1.")
    cause: str

    def __str__(self) -> str:
        more = len(self.lines) - LINES_SHOWN
        shown = ", ".join(map(str, self.lines[:LINES_SHOWN])) + (f" and {more} more" * (more > 0))
        return f"{self.file}, line{'s' * (len(self.lines) > 1)} {shown}: {self.cause}"


class ImportReport(BaseModel):
    workloads: list[ImportedWorkload] = []
    problems: list[LineProblem] = Field([], description="What was left out, grouped by cause.")


class Problems:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], list[int]] = {}

    def add(self, file: str, line: int, cause: str) -> None:
        self._lines.setdefault((file, cause), []).append(line)

    def grouped(self) -> list[LineProblem]:
        return [
            LineProblem(file=file, lines=sorted(lines), cause=cause)
            for (file, cause), lines in self._lines.items()
        ]
