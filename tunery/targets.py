"""Targets as users write them. TVM has the last word, in `workers.prepare`."""

import json
import re
from typing import Any

from tunery.errors import InvalidError, brief

HOST_CPU = "cpu"
MAX_LENGTH = 4096
KINDS = ("llvm", "cuda", "rocm", "hexagon")

TargetSpec = str | dict[str, Any]

_TAG = re.compile(r"[a-z0-9][\w.-]*(/[\w.-]+)+", re.ASCII)
_SHORT_FORMS = {
    "cuda": ("arch", re.compile(r"sm_\d{2,3}[a-z]?")),
    "rocm": ("mcpu", re.compile(r"gfx[0-9a-f]{3,4}")),
}


def parse_target(value: object) -> TargetSpec:
    """Give one spelling to each target: `cpu`, a TVM tag, or TVM's target JSON."""
    if len(str(value)) > MAX_LENGTH:
        raise InvalidError(f"a target may be at most {MAX_LENGTH} characters long")
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidError(f"the target is not valid JSON: {error}") from None
    if isinstance(value, dict):
        if value.get("kind") not in KINDS:
            kind = brief(value.get("kind"))
            raise InvalidError(f"unknown target kind {kind}; choose from {', '.join(KINDS)}")
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:
            raise InvalidError(f"the target is not valid JSON: {error}") from None
        return value
    if isinstance(value, str) and (target := _parse_name(value.strip().lower())):
        return target
    raise InvalidError(
        f"unknown target {brief(value)}; give cpu, a TVM tag such as nvidia/nvidia-h100, "
        "a short form such as cuda:sm_90 or rocm:gfx90a, or TVM's target JSON"
    )


def named_target(value: object) -> TargetSpec:
    """`parse_target`, where no model is there to name the field."""
    try:
        return parse_target(value)
    except InvalidError as error:
        raise InvalidError(error.cause, "target") from None


def _parse_name(name: str) -> TargetSpec | None:
    if name == HOST_CPU or _TAG.fullmatch(name):
        return name
    if name in KINDS:
        return {"kind": name}
    kind, _, architecture = name.partition(":")
    if kind in _SHORT_FORMS:
        key, pattern = _SHORT_FORMS[kind]
        if pattern.fullmatch(architecture):
            return {"kind": kind, key: architecture}
    return None


def target_name(target: TargetSpec) -> str:
    """As a user would type it."""
    if isinstance(target, dict):
        key, _ = _SHORT_FORMS.get(target["kind"], ("", None))
        short = f"{target['kind']}:{target[key]}" if key in target else str(target["kind"])
        if _parse_name(short) == target:
            return short
    return target_text(target)


def target_text(target: TargetSpec) -> str:
    """A text that is equal for equal targets, and that `parse_target` reads back."""
    return target if isinstance(target, str) else json.dumps(target, sort_keys=True)
