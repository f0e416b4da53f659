"""What `tunery compile` reports of a model for ONNX Runtime."""

from pydantic import BaseModel, Field

from tunery.core.comparison import Comparison, Text

MODEL_FILE, KERNELS_FILE, REPORT_FILE = "model.onnx", "kernels.so", "tunery_report.json"


class Race(BaseModel):
    sizes: dict[str, int]
    speed: float = Field(description="ONNX Runtime's time over the custom operator's.")
    is_won: bool = Field(description="If not, ONNX Runtime's nodes serve the sizes near these.")


class CompiledPart(BaseModel):
    name: str
    operators: dict[str, int] = Field(description="How many nodes of each kind it stands for.")
    share: float = Field(description="Of the source's time.")
    dims: dict[str, int | str]
    job: str | None
    races: list[Race]


class Stayed(BaseModel):
    reason: str
    operators: dict[str, int]


class Input(BaseModel):
    dtype: str
    shape: list[int]


class CompileReport(BaseModel):
    name: Text
    dims: dict[Text, int | Text]
    inputs: dict[Text, Input] = Field(description="The model's, at one size that it takes.")
    jobs: list[Text] = Field(description="Those of all its parts, also of the ones that lost.")
    parts: list[CompiledPart]
    stayed: list[Stayed]
    comparison: Comparison | None = Field(description="Null if no part was compiled.")
    notes: list[str] = []
