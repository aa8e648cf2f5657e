"""One file for each `quant_method`. Its `reader(settings)` checks the config, and returns what reads a layer."""

from cutlass_ops.hf.loading.readers import awq, bitsandbytes, compressed_tensors, fp8, gptq, mxfp4
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader

_READERS = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "compressed-tensors": compressed_tensors.reader,
    "bitsandbytes": bitsandbytes.reader,
    "mxfp4": mxfp4.reader,
    "fp8": fp8.reader,
    "fbgemm_fp8": fp8.fbgemm_reader,
}
TORCHAO = "torchao"  # Its files hold its own tensor types, so it reads them itself.


def method_of(settings: Settings) -> str:
    """Returns the `quant_method`. Old writers gave none, and are known by their keys."""
    if settings.get("quant_method") is not None:
        return settings.word("quant_method").replace("compressed_tensors", "compressed-tensors")
    if settings.get("load_in_4bit", "load_in_8bit"):
        return "bitsandbytes"
    if settings.get("config_groups"):
        return "compressed-tensors"
    if settings.get("w_bit", "q_group_size", "zero_point") is not None:
        return "awq"
    return "gptq" if settings.get("desc_act", "damp_percent", "sym") is not None else ""


def reader_for(settings: Settings) -> Reader:
    if (method := method_of(settings)) not in _READERS:
        settings.refuse(["quant_method"], method or None, f"one of {', '.join([*_READERS, TORCHAO])}")
    return _READERS[method](settings)
