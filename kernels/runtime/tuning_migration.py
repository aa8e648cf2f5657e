"""Brings a file of tuning results from format 1 to format 2, which describes an epilogue as a list of terms."""

import contextlib
from typing import Any

Json = dict[str, Any]


def from_format_1(document: Json) -> Json:
    return document | {"format": 2, "configs": list(map(_entry, document["configs"]))}


def _entry(entry: Any) -> Any:
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # A damaged entry is kept, and reported when read.
        if entry["for"]["kernel"] == "triton_gemm":
            return entry | {"for": _triton_subject(entry["for"])}
        if "epilogue" in entry["for"]:
            return entry | {"for": _cute_subject(dict(entry["for"]))}
    return entry


def _cute_subject(subject: Json) -> Json:
    if subject.pop("blockwise", False):
        subject["problem"] = subject["problem"] | {"blockwise": True}
    kernel = subject["kernel"].replace("sm90_grouped", "sm90_gemm")
    return subject | {"kernel": kernel, "epilogue": _epilogue(subject["epilogue"])}


def _triton_subject(subject: Json) -> Json:
    variant = subject["variant"] | {"epilogue": _epilogue(subject["variant"]["epilogue"])}
    if "packed" in variant:
        variant["packed"] = {name: value for name, value in variant["packed"].items() if value is not None}
    if subject["groups"] > 1:
        variant.setdefault("form", "batched")
    return subject | {"variant": variant}


def _epilogue(old: Json) -> Json:
    scale, activation = "float32" if old.get("scaled") else None, old.get("activation")
    gate = old.get("gate", {}) | ({"activation": activation} if activation else {})
    terms = {
        "ZeroPoint": old.get("zero_point") and {"azp": "int32", "azp_adj": "int32"},
        "RowScale": scale and {"scale_a": scale},
        "ColumnScale": (scale or old.get("channel_scale")) and {"scale_b": scale or old["channel_scale"]},
        "Bias": old.get("bias") and {"bias": old["bias"]},
        "Gate": gate if old.get("gated") else None,
        "Activation": None if old.get("gated") else activation and {"name": activation},
        "Residual": old.get("residual") and {"residual": old["residual"]},
        "RowWeight": old.get("row_weight") and {"row_weight": old["row_weight"]},
        "OutScale": old.get("out_scale") and {"out_scale": "float32"},
    }
    present = [{name: fields} for name, fields in terms.items() if isinstance(fields, dict)]
    return {"out": old["out"]} | ({"terms": present} if present else {})
