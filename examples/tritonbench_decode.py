"""Enters our decode kernel, as `cutlass_ops`, in TritonBench's `decoding_attention` operator, and runs that.

    python examples/tritonbench_decode.py path/to/tritonbench --only triton_splitk,cutlass_ops --cudagraph

The first argument is a checkout of TritonBench, with its requirements and xformers installed. The others are those of
its run.py. The checkout is not edited.
"""

import argparse
import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor

from cutlass_ops.compat import flash_attn_with_kvcache

OPERATOR = "decoding_attention"
NAME = "cutlass_ops"
UNPUBLISHED = "gen_ai.llm_inference.fb.llm.quantization.kv_quantize"


def import_operator() -> ModuleType:
    """It asks for a module and a library of Meta's own build. Only `fbgemm_gqa_fp8kv`, which is off, uses them."""
    load_library = torch.ops.load_library

    def load_unless_build_target(path: str) -> None:
        if not str(path).startswith("//"):
            load_library(path)

    def quantize_kv_fp8(*_: object) -> None:
        raise RuntimeError(f"this entry needs {UNPUBLISHED}, which is not published")

    if importlib.util.find_spec("gen_ai") is None:
        sys.modules[UNPUBLISHED] = ModuleType(UNPUBLISHED)
        vars(sys.modules[UNPUBLISHED])["quantize_kv_fp8"] = quantize_kv_fp8
    with mock.patch.object(torch.ops, "load_library", load_unless_build_target):
        return importlib.import_module(f"tritonbench.operators.{OPERATOR}.operator")


def register() -> None:
    from tritonbench.utils.triton_op import register_benchmark

    module = import_operator()

    @register_benchmark(operator_name=OPERATOR, func_name=NAME, fwd_only=True)
    def entry(self: object, q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor) -> Callable[[], object]:
        return lambda: flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=cache_seqlens, causal=module.CAUSAL)

    setattr(module.Operator, NAME, entry)  # TritonBench looks an entry up on the operator, by its name.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed on to run.py")
    args = parser.parse_args()
    runner = args.checkout.resolve() / "run.py"
    if not runner.is_file():
        parser.error(f"{args.checkout} has no run.py; it must be a checkout of TritonBench")
    if "--isolate" in args.options:
        parser.error("--isolate runs the operator in a new process, which would lack our entry")
    if importlib.util.find_spec("xformers") is None:
        parser.error("xformers is not installed; the operator needs it to load, and for its baseline")

    sys.path.insert(0, str(runner.parent))
    register()
    sys.argv = [str(runner), "--op", OPERATOR, *args.options]
    runpy.run_path(str(runner), run_name="__main__")


if __name__ == "__main__":
    main()
