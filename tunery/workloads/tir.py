"""A function sent as TIR, and what can be checked on its JSON before TVM reads it."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from tunery.errors import InvalidError, brief
from tunery.workloads.fields import Fields

TVM_VERSION = version("apache-tvm")
MAX_NODES = 200_000

# These nodes hold code or data rather than IR, and loading one can crash TVM.
_FOREIGN_NODES = ("ffi.Function", "ffi.Module", "ffi.Tensor", "ffi.OpaquePyObject")


def is_tvm_json(value: object) -> bool:
    return isinstance(value, dict) and "nodes" in value and "root_index" in value


def _checked_json(value: Any) -> str:
    if isinstance(value, str):
        try:
            value = json.loads(value.removeprefix("\N{BYTE ORDER MARK}"))
        except (ValueError, RecursionError) as error:
            raise InvalidError(
                f"not JSON ({error}); send the output of tvm.ir.save_json, not TVMScript"
            ) from None
    if not is_tvm_json(value) or not isinstance(value["nodes"], list):
        raise InvalidError("not the output of tvm.ir.save_json: it needs root_index and nodes")
    metadata = value.get("metadata")
    saved_by = metadata.get("tvm_version") if isinstance(metadata, dict) else None
    if str(saved_by).split(".")[:2] != TVM_VERSION.split(".")[:2]:
        raise InvalidError(
            f"saved by TVM {brief(saved_by)}, whose JSON this service's TVM {TVM_VERSION} "
            "cannot read; save it again with that version"
        )
    _check_nodes(value["nodes"], value["root_index"])
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _check_nodes(nodes: list[Any], root: object) -> None:
    if len(nodes) > MAX_NODES:
        raise InvalidError(f"has {len(nodes):,} nodes, past the limit of {MAX_NODES:,}")
    for position, node in enumerate(nodes):
        if not isinstance(node, dict) or not isinstance(node.get("type"), str):
            raise InvalidError(f"node {position} has no type")
        if node["type"] in _FOREIGN_NODES:
            raise InvalidError(f"node {position} is an {node['type']}, which is not TIR")
        # TVM writes each node after its items, so a forward reference is a cycle or damage.
        if not all(isinstance(item, int) and 0 <= item < position for item in _items(node)):
            raise InvalidError(f"node {position} refers to a node that does not precede it")
    if not isinstance(root, int) or not 0 <= root < len(nodes):
        raise InvalidError(f"root_index {brief(root)} is not one of the {len(nodes)} nodes")
    if nodes[root]["type"] not in ("ir.IRModule", "tirx.PrimFunc"):
        raise InvalidError(f"holds {brief(nodes[root]['type'])}, not a PrimFunc or an IRModule")


def _items(node: dict[str, Any]) -> Iterator[object]:
    if node["type"] in ("ffi.Array", "ffi.Map") and isinstance(node.get("data"), list):
        yield from node["data"]


class TirFunction(Fields):
    """Any static-shape TIR function, as a PrimFunc or an IRModule of one function."""

    op: Literal["tir"]
    module: Annotated[
        str,
        BeforeValidator(_checked_json),
        WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}]}),
    ] = Field(description="The output of tvm.ir.save_json, as a string or as an object.")

    def title(self) -> str:
        return "TIR function"
