import pytest

triton = pytest.importorskip("triton")


def test_the_bare_read_keeps_its_wide_loads():
    from triton.backends.compiler import GPUTarget

    from cutlass_ops.bench.floor import WORDS_PER_BLOCK, bare_read

    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1)}
    signature = {"words": "*fp32", "sums": "*fp32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(bare_read, signature, {"BLOCK": WORDS_PER_BLOCK}, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    threads = 32 * kernel.metadata.num_warps
    assert kernel.asm["ptx"].count("ld.global.v4") == WORDS_PER_BLOCK // 4 // threads
