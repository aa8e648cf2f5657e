"""A persistent, warp-specialized attention. One warpgroup loads, and two attend with 64 queries each."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32

from cutlass_ops.kernels.common.attention.arguments import PrefillArguments
from cutlass_ops.kernels.common.attention.combine import Combiner
from cutlass_ops.kernels.common.attention.dropout import Dropout
from cutlass_ops.kernels.common.attention.tile_states import TileClassifier
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.sm90.prefill import partials
from cutlass_ops.kernels.sm90.prefill.config import CONSUMERS, TILE_ROWS, PrefillSpec
from cutlass_ops.kernels.sm90.prefill.consumer import Consumer
from cutlass_ops.kernels.sm90.prefill.producer import Producer, TensorMaps
from cutlass_ops.kernels.sm90.prefill.storage import SharedStorage

_PRODUCER_WARPS = 4


class Prefill:
    def __init__(self, spec: PrefillSpec) -> None:
        self.spec = spec
        self.shared = SharedStorage(spec)
        self.producer_registers, self.consumer_registers = (56, 224) if spec.copies_rows else (40, 232)

    @cute.jit
    def __call__(self, arguments: PrefillArguments, stream: CUstream) -> None:
        self._classify_tiles(arguments, stream)
        name_kernel(self.kernel, self.spec.name)
        self.kernel(arguments, self._tensor_maps(arguments)).launch(
            grid=(Int32(arguments.attention.work.ctas), 1, 1),
            block=(32 * _PRODUCER_WARPS + 128 * CONSUMERS, 1, 1),
            smem=self.spec.shared.end,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )
        if arguments.attention.work.splits > 1:
            self._combine(arguments, stream)

    @cute.kernel
    def kernel(self, arguments: PrefillArguments, maps: TensorMaps) -> None:
        spec, warp = self.spec, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        cute.arch.griddepcontrol_launch_dependents()
        if warp == 0:
            with cute.arch.elect_one():
                self._init_barriers()
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()

        if warp < _PRODUCER_WARPS:
            cute.arch.setmaxregister_decrease(self.producer_registers)
            if warp < spec.producer_threads // 32:
                Producer(spec, self.shared, arguments, maps, warp).run()
        else:
            cute.arch.setmaxregister_increase(self.consumer_registers)
            dropout = Dropout.read(arguments.dropout) if cutlass.const_expr(spec.dropout) else None
            Consumer(spec, self.shared, arguments, dropout, warp - _PRODUCER_WARPS).run()

    def _classify_tiles(self, arguments: PrefillArguments, stream: CUstream) -> None:
        spec = self.spec
        if spec.planned and spec.features.mask:
            TileClassifier(spec.features.mask, TILE_ROWS, spec.tile_keys, spec.staged_bias).launch(arguments, stream)

    def _combine(self, arguments: PrefillArguments, stream: CUstream) -> None:
        output = partials.output_of(self.spec, arguments.attention)
        Combiner(output.features, TILE_ROWS, has_records=False).launch(output.arguments, stream)

    def _init_barriers(self) -> None:
        copiers, readers = self.spec.copies_rows * self.spec.producer_threads, 4 * CONSUMERS
        self.shared.q_pipeline.init(1, readers)
        self.shared.k_pipeline.init(1 + copiers, readers)
        self.shared.v_pipeline.init(copiers or 1, readers)

    def _tensor_maps(self, arguments: PrefillArguments) -> TensorMaps:
        shared, features, attention = self.shared, self.spec.features, arguments.attention
        batch, kv_heads, ratio, queries, _, capacity, *_ = attention.sizes
        q = shared.q_piece.tensor_map(attention.q, batch, kv_heads * ratio, queries, features.head_size)
        k = v = bias = None
        if not self.spec.copies_rows:
            k = shared.k.tensor_map(attention.k, batch, kv_heads, capacity, features.head_size)
            v = shared.v.tensor_map(attention.v, batch, kv_heads, capacity, features.value_size)
        if self.spec.staged_bias:
            bias = shared.bias.tensor_map(attention.mask, batch, kv_heads * ratio, queries, capacity)
        return TensorMaps(q, k, v, bias)
