"""What the compiler has done in this process, from its own counters."""

from torch._dynamo.utils import counters


def compiler_counts() -> dict[str, int]:
    inductor, autograd = counters["inductor"], counters["aot_autograd"]
    return {
        "graphs_traced": counters["stats"]["unique_graphs"],
        "graphs_compiled": inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
        "graphs_loaded": inductor["fxgraph_cache_hit"],
        "autograd_cache_misses": autograd["autograd_cache_miss"] + autograd["autograd_cache_bypass"],
        "cuda_graphs_skipped": inductor["cudagraph_skips"],
    }
