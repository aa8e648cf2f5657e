"""A persistent decode-attention kernel, between the kernels that plan a mask and combine splits.

Four producer warps stream K and V through a pipeline, and run ahead across the ends of sequences. Four consumer warps
walk the same segments in lockstep. For each tile they take `K @ q.T`, the softmax, and `V.T @ weights.T`, and wait for
each product. The output's accumulator stays in registers, so tensor memory holds one product at a time.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PRODUCER_WARPS, AttentionArguments
from cutlass_ops.kernels.common.attention.combine import Combiner
from cutlass_ops.kernels.common.attention.loader import Loader, Lookup
from cutlass_ops.kernels.common.attention.output import Output
from cutlass_ops.kernels.common.attention.plan import Planner
from cutlass_ops.kernels.common.attention.schedule import Schedule, Segment
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.sm100.decode.config import CONSUMER_WARPS, DecodeSpec
from cutlass_ops.kernels.sm100.decode.mma import TensorCores
from cutlass_ops.kernels.sm100.decode.rows import Rows, begin
from cutlass_ops.kernels.sm100.decode.shared import Stage, consumer_thread, pipeline_of, q_matrix, weights_matrix


class Decode:
    def __init__(self, spec: DecodeSpec, cores: type[TensorCores]) -> None:
        self.spec = spec
        self.cores = cores
        self.planner = Planner(spec.features, spec.tile_keys)
        self.combiner = Combiner(spec.features, spec.rows)

    @cute.jit
    def __call__(self, arguments: AttentionArguments, stream: CUstream) -> None:
        if cutlass.const_expr(self.spec.features.mask is not None):
            self.planner.launch(arguments, stream)
        name_kernel(self.kernel, self.spec.name)
        self.kernel(arguments).launch(
            grid=(Int32(arguments.work.ctas), 1, 1),
            block=(32 * (PRODUCER_WARPS + CONSUMER_WARPS), 1, 1),
            smem=Int32(arguments.work.shared_bytes),
            min_blocks_per_mp=self.spec.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )
        if arguments.work.record_count > 0:
            self.combiner.launch(arguments, stream)

    @cute.kernel
    def kernel(self, arguments: AttentionArguments) -> None:
        spec = self.spec
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        pipeline, cores = pipeline_of(spec), self.cores(spec, warp)
        schedule = Schedule(spec.features, arguments, spec.tile_keys, 1)

        if warp == 0:
            with cute.arch.elect_one():
                pipeline.init(32 * PRODUCER_WARPS, CONSUMER_WARPS)
        # In this order, no kernel holds tensor memory while it waits for a kernel that has yet to get its own.
        cute.arch.griddepcontrol_wait()
        cores.allocate()
        cute.arch.griddepcontrol_launch_dependents()

        if warp < PRODUCER_WARPS:
            self._produce(schedule, pipeline, Loader(spec, schedule, warp))
        else:
            self._consume(schedule, pipeline, cores)
        cores.free()

    @cute.jit
    def _produce(self, schedule: Schedule, pipeline: Pipeline, loader: Loader) -> None:
        cta_range = schedule.work_range()
        position, unit, offset, step = cta_range.start, cta_range.unit, cta_range.offset, Int32(0)
        while position < cta_range.end:
            segment = schedule.segment(cta_range, position, unit, offset)
            last = segment.end_tile - 1
            lookup = loader.look_up(segment, cutlass.min(segment.first_tile, last))
            for tile in cutlass.range(segment.first_tile, segment.end_tile, unroll=1):
                following = loader.look_up(segment, cutlass.min(tile + 1, last))
                self._load(pipeline, loader, segment, tile, lookup, step)
                lookup = following
                step += 2
            position, unit, offset = schedule.after(segment, position, offset)
        ptx.finish_copies()

    def _load(
        self, pipeline: Pipeline, loader: Loader, segment: Segment, tile: Int32, lookup: Lookup, step: Int32
    ) -> None:
        for side in (0, 1):
            pipeline.wait_empty(step + side)
            loader.fill(Stage(self.spec, pipeline.stage(step + side), side == 1), segment, tile, lookup)
            cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(step + side))

    @cute.jit
    def _consume(self, schedule: Schedule, pipeline: Pipeline, cores: TensorCores) -> None:
        spec, work = self.spec, schedule.arguments.work
        output = Output(spec.features, schedule.arguments, spec.rows)
        records = (consumer_thread() == 0) & (work.record_count > 0)
        own_record = output.record_address(cute.arch.block_idx()[0])
        ptx.store_global(own_record, [Int32(0)] * 4, when=records & ~schedule.has_record_for_each_unit())

        cta_range = schedule.work_range()
        position, unit, offset, step = cta_range.start, cta_range.unit, cta_range.offset, Int32(0)
        while position < cta_range.end:
            segment = schedule.segment(cta_range, position, unit, offset)
            if segment.first_tile < segment.end_tile:
                rows = begin(spec, schedule.masking, output, segment)
                ptx.store_global(output.record_address(segment.record_index), segment.record, records & segment.opens)
                for tile in cutlass.range(segment.first_tile, segment.end_tile, unroll=1):
                    self._attend(rows, pipeline, cores, step, schedule.first_key(segment, tile))
                    step += 2
                rows.write(output, segment)
            position, unit, offset = schedule.after(segment, position, offset)

    def _attend(self, rows: Rows, pipeline: Pipeline, cores: TensorCores, step: Int32, first_key: Int32) -> None:
        spec = self.spec
        keys, values = Stage(spec, pipeline.stage(step), False), Stage(spec, pipeline.stage(step + 1), True)
        pipeline.wait_full(step)
        operand, biases = keys.operand(), rows.biases(keys.entry, first_key)
        (products,) = cores.multiply(operand, q_matrix(spec), False, step)
        self._release(pipeline, step)
        rows.online_softmax(products, biases)

        pipeline.wait_full(step + 1)
        blocks = cores.multiply(values.operand(), weights_matrix(spec), True, step + 1)
        self._release(pipeline, step + 1)
        rows.accumulate(blocks)

    @cute.jit
    def _release(self, pipeline: Pipeline, step: Int32) -> None:
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            cute.arch.mbarrier_arrive(pipeline.empty(step))
