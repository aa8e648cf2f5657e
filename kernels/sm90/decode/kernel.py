"""A persistent decode-attention kernel. One that plans a mask may come before it, and one that combines splits after.

Four producer warps stream tiles of K and V through a pipeline, and run ahead across the ends of sequences, so the
memory never idles. The consumer warps walk the same segments.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PRODUCER_WARPS, AttentionArguments
from cutlass_ops.kernels.common.attention.combine import Combiner
from cutlass_ops.kernels.common.attention.loader import Loader
from cutlass_ops.kernels.common.attention.output import Output
from cutlass_ops.kernels.common.attention.plan import Planner
from cutlass_ops.kernels.common.attention.schedule import Schedule, Segment, WorkRange
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.sm90.decode.append import Appender
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec
from cutlass_ops.kernels.sm90.decode.epilogue import Epilogue
from cutlass_ops.kernels.sm90.decode.latent import LatentRows
from cutlass_ops.kernels.sm90.decode.rows import Rows, begin_row
from cutlass_ops.kernels.sm90.decode.stage import stage_at

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 72, 184  # of half an SM
_PREFETCHED_TILES = 3


class Decode:
    def __init__(self, spec: DecodeSpec) -> None:
        self.spec = spec
        self.planner = Planner(spec.features, spec.tile_keys)
        self.combiner = Combiner(spec.features, spec.rows)

    @cute.jit
    def __call__(self, arguments: AttentionArguments, stream: CUstream) -> None:
        if cutlass.const_expr(self.spec.features.mask is not None):
            if arguments.work.is_planned == 0:
                self.planner.launch(arguments, stream)
        name_kernel(self.kernel, self.spec.name)
        self.kernel(arguments).launch(
            grid=(Int32(arguments.work.ctas), 1, 1),
            block=(32 * (PRODUCER_WARPS + self.spec.consumer_warps), 1, 1),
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
        pipeline = Pipeline(ptx.shared_base() + spec.barriers_offset, spec.stages)
        schedule = Schedule(spec.features, arguments, spec.tile_keys, spec.row_groups)

        cute.arch.griddepcontrol_launch_dependents()
        if warp == 0:
            with cute.arch.elect_one():
                pipeline.init(32 * PRODUCER_WARPS, spec.consumer_warps)
        cute.arch.sync_threads()

        if warp < PRODUCER_WARPS:
            if cutlass.const_expr(spec.ctas_per_sm > 1):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            self._produce(schedule, pipeline, Loader(spec, schedule, warp))
        else:
            if cutlass.const_expr(spec.ctas_per_sm > 1):
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            self._consume(schedule, pipeline, warp - PRODUCER_WARPS)

    @cute.jit
    def _prefetch(self, schedule: Schedule, loader: Loader, cta_range: WorkRange) -> None:
        """Brings the first tiles to the L2 while the kernel before this one ends.

        That kernel may still be writing the lengths, the pages or the cache. A wrong guess only wastes a read.
        """
        if cta_range.start < cta_range.end:
            unit = cutlass.min(cta_range.unit, schedule.units() - 1)
            segment = schedule.segment(cta_range, cta_range.start, unit, cta_range.offset)
            end = cutlass.min(segment.end_tile, segment.first_tile + _PREFETCHED_TILES)
            for tile in cutlass.range(segment.first_tile, end, unroll=1):
                loader.prefetch(stage_at(self.spec, Int32(0)), segment, loader.look_up(segment, tile))

    @cute.jit
    def _produce(self, schedule: Schedule, pipeline: Pipeline, loader: Loader) -> None:
        cta_range = self._wait_for_range(schedule, loader)
        position, unit, offset, step = cta_range.start, cta_range.unit, cta_range.offset, Int32(0)
        while position < cta_range.end:
            segment = schedule.segment(cta_range, position, unit, offset)
            last = segment.end_tile - 1
            lookup = loader.look_up(segment, cutlass.min(segment.first_tile, last))
            for tile in cutlass.range(segment.first_tile, segment.end_tile, unroll=1):
                following = loader.look_up(segment, cutlass.min(tile + 1, last))
                pipeline.wait_empty(step)
                loader.fill(stage_at(self.spec, pipeline.stage(step)), segment, tile, lookup)
                lookup = following
                cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(step))
                step += 1
            position, unit, offset = schedule.after(segment, position, offset)
        ptx.finish_copies()

    @cute.jit
    def _consume(self, schedule: Schedule, pipeline: Pipeline, warp: Int32) -> None:
        spec, work = self.spec, schedule.arguments.work
        group, column_group = divide(warp, spec.column_groups)
        output = Output(spec.features, schedule.arguments, spec.rows)
        epilogue = Epilogue(
            spec, output, ptx.shared_base() + spec.stats_offset, *divide(group, spec.key_groups), column_group
        )
        records = (warp == 0) & (cute.arch.lane_idx() == 0) & (work.record_count > 0)
        self._prefetch_vectors(schedule.arguments, warp)
        cta_range = self._wait_for_range(schedule, None)
        own_record = output.record_address(cute.arch.block_idx()[0])
        ptx.store_global(own_record, [Int32(0)] * 4, when=records & ~schedule.has_record_for_each_unit())

        position, unit, offset, step = cta_range.start, cta_range.unit, cta_range.offset, Int32(0)
        while position < cta_range.end:
            segment = schedule.segment(cta_range, position, unit, offset)
            if segment.first_tile < segment.end_tile:
                rows, new_key = self._begin(schedule, epilogue, segment, warp)
                ptx.store_global(output.record_address(segment.record_index), segment.record, records & segment.opens)
                for tile in cutlass.range(segment.first_tile, segment.end_tile, unroll=1):
                    self._attend(rows, pipeline, step, schedule.first_key(segment, tile), new_key, warp)
                    self._release(pipeline, step, tile + 1 < segment.end_tile)
                    step += 1
                reduced = epilogue.reduce(rows.rows, stage_at(spec, pipeline.stage(step - 1)).address)
                self._release(pipeline, step - 1, Boolean(True))
                epilogue.write(segment, reduced)
                if cutlass.const_expr(spec.combines):
                    epilogue.combine(segment)
            position, unit, offset = schedule.after(segment, position, offset)

    @cute.jit
    def _attend(self, rows: Rows, pipeline: Pipeline, step: Int32, unmasked: Int32, new_key: Any, warp: Int32) -> None:
        keys, stage = self.spec.tile_keys // self.spec.key_groups, stage_at(self.spec, pipeline.stage(step))
        own = divide(warp, self.spec.key_groups)[1] * keys
        pipeline.wait_full(step)
        first_key = stage.first_key(unmasked)
        if cutlass.const_expr(new_key is not None):
            self._appender(rows.masking.arguments, warp).patch(stage, new_key - first_key, own, own + keys)
        for part in cutlass.range(keys // rows.keys_at_once, unroll=1):
            rows.attend(stage, first_key, own + part * rows.keys_at_once)

    @cute.jit
    def _release(self, pipeline: Pipeline, step: Int32, wanted: Boolean) -> None:
        cute.arch.sync_warp()
        if wanted & (cute.arch.lane_idx() == 0):
            cute.arch.mbarrier_arrive(pipeline.empty(step))

    def _begin(self, schedule: Schedule, epilogue: Epilogue, segment: Segment, warp: Int32) -> tuple[Rows, Any]:
        """Returns the segment's rows, and the slot of its new key if it has one."""
        spec, masking, append = self.spec, schedule.masking, self.spec.features.append
        counter = epilogue.counter(segment)[0]
        seen = counter.peek() if spec.combines else None
        first = 16 * epilogue.row_group + (cute.arch.lane_idx() >> 2)
        rows = [epilogue.output.row(segment.unit, first + below) for below in range(0, min(spec.rows, 16), 8)]
        new_key, prepared = None, [None] * len(rows)
        if append is not None:
            appender = self._appender(schedule.arguments, warp)
            new_key = appender.prepare(segment)
            prepared = [appender.row_address(cutlass.min(row.index, append.ratio - 1)) for row in rows]
        column = epilogue.column_group * spec.warp_columns if spec.features.rope else 0
        lanes = [begin_row(spec, masking, x, segment.length, at, column) for x, at in zip(rows, prepared, strict=True)]
        if seen is not None:
            counter.open(seen)
        whole = Rows(spec, masking, lanes)
        return LatentRows.of(whole, epilogue.row_group, epilogue.column_group) if spec.features.rope else whole, new_key

    def _appender(self, arguments: AttentionArguments, warp: Int32) -> Appender:
        assert self.spec.features.append is not None
        return Appender(self.spec, self.spec.features.append, arguments, warp)

    def _prefetch_vectors(self, arguments: AttentionArguments, warp: Int32) -> None:
        """Brings the layer's small weights to the L2. Behind a stream of large ones, memory takes microseconds."""
        if self.spec.features.append is not None:
            self._appender(arguments, warp).prefetch()
        if (dtype := self.spec.features.sinks) is not None:
            head = 32 * warp + cute.arch.lane_idx()
            ptx.prefetch_l2(
                arguments.sinks.at(dtype, head), when=head < arguments.sizes.kv_heads * arguments.sizes.ratio
            )

    @cute.jit
    def _wait_for_range(self, schedule: Schedule, loader: Loader | None) -> WorkRange:
        """Waits for the kernel before this one, as late as possible. Lengths seldom change, so they are guessed."""
        if cutlass.const_expr(self.spec.features.mask is not None):
            if cutlass.const_expr(loader is not None):
                if schedule.arguments.work.is_planned != 0:
                    self._prefetch(schedule, loader, schedule.work_range())
            cute.arch.griddepcontrol_wait()
            start, end, share, unit, offset = schedule.work_range()
        else:
            guess = schedule.guess()
            start, end, share, unit, offset = guess.work_range()
            if cutlass.const_expr(loader is not None):
                self._prefetch(guess, loader, WorkRange(start, end, share, unit, offset))
            cute.arch.griddepcontrol_wait()
            if not guess.guess_holds():
                start, end, share, unit, offset = schedule.work_range()
        return WorkRange(start, end, share, unit, offset)
