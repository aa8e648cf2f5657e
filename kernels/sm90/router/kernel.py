"""One CTA routes all tokens. A warp picks a token's experts, and the pairs are then sorted by counting.

Lane `l` holds the scores of experts `l`, `l + 32` and so on. After the choice, lane `j` holds the token's choice `j`.
"""

import functools
import math
from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.sm90.router.launch import MAX_WARPS, RouteArguments, RouteSpec

_TAKEN, _NAN = -(2**31), 2**31 - 1  # as ranks


class Router:
    def __init__(self, spec: RouteSpec) -> None:
        self.spec, self.rule = spec, spec.rule
        self.slots = -(-spec.experts // 32)  # of each lane

    @cute.jit
    def __call__(self, given: RouteArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, self.spec.name)
        self.kernel(given).launch(
            grid=(1, 1, 1),
            block=(32 * Int32(given.warps), 1, 1),
            max_number_threads=(32 * MAX_WARPS, 1, 1),
            smem=2 * 4 * 32 * self.slots,
            preferred_smem_carveout=100,  # as in the matmuls that run beside it
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, given: RouteArguments) -> None:
        thread, own, lane = cute.arch.thread_idx()[0], cute.arch.warp_idx(), cute.arch.lane_idx()
        warps, choices = Int32(given.warps), self.rule.choices
        rounds = ceil_div(Int32(given.tokens), warps)
        # For each expert: its count and later its next place; and a bit for each warp that chose it in this round.
        starts, choosers = ptx.shared_base(), ptx.shared_base() + 4 * 32 * self.slots
        cute.arch.griddepcontrol_launch_dependents()
        for word in cutlass.range(thread, 2 * 32 * self.slots, 32 * warps, unroll=1):
            ptx.store_shared(starts + 4 * word, [Int32(0)])
        self._prefetch(given)
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()

        # 1. Choose and count, from the last round to the first, whose choices then stay in registers.
        expert = Int32(0)
        for turn in cutlass.range(rounds, unroll=1):
            token = (rounds - 1 - turn) * warps + own
            if token < given.tokens:
                expert = self._choose(given, token)
                ptx.update_shared("add.u32", starts + 4 * expert, Int32(1), when=lane < choices)
        cute.arch.sync_threads()

        # 2. Turn the counts into places.
        if own == 0:
            self._scan(given, starts)

        # 3. Place each round's pairs. A token chooses an expert once, so the warps' order is that of the pairs.
        for turn in cutlass.range(rounds, unroll=1):
            token = turn * warps + own
            pair, exists = Int64(token) * choices + lane, (token < given.tokens) & (lane < choices)
            if (turn > 0) & exists:
                expert = Int32(ptx.load(torch.int64, given.ids + 8 * pair))
            ptx.update_shared("or.b32", choosers + 4 * expert, Int32(1) << own, when=exists)
            cute.arch.sync_threads()
            before = ptx.load_shared(Int32, 1, choosers + 4 * expert)[0] & (Int32(1) << own) - 1
            place = ptx.load_shared(Int32, 1, starts + 4 * expert)[0] + Int32(cute.arch.popc(before))
            self._place(given, token, pair, expert, Int64(place), exists)
            cute.arch.sync_threads()
            for each in cutlass.range(thread, self.spec.experts, 32 * warps, unroll=1):
                count = Int32(cute.arch.popc(ptx.load_shared(Int32, 1, choosers + 4 * each)[0]))
                ptx.update_shared("add.u32", starts + 4 * each, count)
                ptx.store_shared(choosers + 4 * each, [Int32(0)])
            cute.arch.sync_threads()

    def _prefetch(self, given: RouteArguments) -> None:
        if self.spec.bias is not None:
            for expert in self._experts():
                ptx.prefetch_l2(given.bias.at(self.spec.bias, 0, expert, 0), when=expert < self.spec.experts)

    def _choose(self, given: RouteArguments, token: Int32) -> Int32:
        """Writes the token's ids and weights, and returns this lane's id."""
        spec, rule, lane = self.spec, self.rule, cute.arch.lane_idx()
        exist = [expert < spec.experts for expert in self._experts()]
        columns = [cutlass.min(expert, spec.experts - 1) for expert in self._experts()]
        logits = [Float32(ptx.load(spec.logits, given.logits.at(spec.logits, token, each, 0))) for each in columns]
        ranked = scores = [_rounded(rule.scores_dtype, score) for score in _scored(rule.scoring, logits, exist)]
        if spec.bias is not None:
            biases = [Float32(ptx.load(spec.bias, given.bias.at(spec.bias, 0, each, 0))) for each in columns]
            dtype = torch.promote_types(rule.scores_dtype, spec.bias)
            ranked = [_rounded(dtype, score + bias) for score, bias in zip(scores, biases, strict=True)]
        ranks = [_rank(score) for score in ranked]
        ranks = self._within_groups(ranks) if rule.groups > 1 else ranks
        ranks = [ptx.select(exists, rank, _TAKEN) for exists, rank in zip(exist, ranks, strict=True)]

        expert, is_choice = Int32(0), lane < rule.choices
        for choice in range(rule.choices):
            _, best, ranks = self._take_best(ranks)
            expert = ptx.select(lane == choice, best, expert)
        held = [warp.from_lane(score.bitcast(Int32), expert & 31) for score in scores]
        weight = ptx.pick(expert >> 5, held).bitcast(Float32)
        if rule.normalization == "sum":
            weight = weight / (warp.reduce_float_sum(ptx.select(is_choice, weight, 0.0)) + rule.eps)
        elif rule.normalization == "softmax":
            (weight,) = _scored("softmax", [weight], [is_choice])
        pair = Int64(token) * rule.choices + lane
        address = given.weights + spec.weights.itemsize * pair
        ptx.store_rounded("global", spec.weights, address, [weight * rule.factor], when=is_choice)
        _store_index(given.ids + 8 * pair, expert, is_choice)
        return expert

    def _within_groups(self, ranks: list[Int32]) -> list[Int32]:
        """Returns the ranks, with `dropped_score` for the experts outside the best groups."""
        rule, lane, size = self.rule, cute.arch.lane_idx(), self.spec.experts // self.rule.groups
        groups = [Int32(cutlass.Uint32(expert) // size) for expert in self._experts()]
        own, totals = Int32(0), []
        for group in range(rule.groups):
            members = [ptx.select(each == group, rank, _TAKEN) for each, rank in zip(groups, ranks, strict=True)]
            total = Float32(0)
            for _ in range(rule.group_terms):
                top, _, members = self._take_best(members)
                total += _score_of(top)
            totals.append(_rank(total))
            own = ptx.select(lane == group, totals[-1], own)
        ahead = sum(Int32((total > own) | ((total == own) & (group < lane))) for group, total in enumerate(totals))
        kept = Int32(cute.arch.vote_ballot_sync(ahead < rule.kept_groups))
        dropped = _rank(Float32(rule.dropped_score))
        return [
            ptx.select(kept >> (each & 31) & 1 == 1, rank, dropped) for each, rank in zip(groups, ranks, strict=True)
        ]

    def _take_best(self, ranks: list[Int32]) -> tuple[Int32, Int32, list[Int32]]:
        """Returns the best rank, the first expert that has it, and the ranks without that expert's."""
        top, pairs = (
            warp.reduce_max(functools.reduce(cutlass.max, ranks)),
            list(zip(self._experts(), ranks, strict=True)),
        )
        negated = (ptx.select(rank == top, -expert, _TAKEN) for expert, rank in pairs)
        best = -warp.reduce_max(functools.reduce(cutlass.max, negated))
        return top, best, [ptx.select(expert != best, rank, _TAKEN) for expert, rank in pairs]

    def _scan(self, given: RouteArguments, starts: Int32) -> None:
        before = Int32(0)
        for expert in self._experts():
            count = ptx.load_shared(Int32, 1, starts + 4 * expert)[0]
            end = before + warp.running_total(count)
            ptx.store_shared(starts + 4 * expert, [end - count])
            ptx.store_global(given.offsets + 4 * expert, [end], when=expert < self.spec.experts)
            before = warp.from_lane(end, 31)

    @staticmethod
    def _place(given: RouteArguments, token: Int32, pair: Int64, expert: Int32, place: Int64, exists: Boolean) -> None:
        _store_index(given.places + 8 * pair, Int32(place), exists)
        for vector, value in ((given.sorted_ids, expert), (given.order, Int32(pair)), (given.sorted_tokens, token)):
            _store_index(vector + 8 * place, value, exists)

    def _experts(self) -> list[Int32]:
        return [32 * slot + cute.arch.lane_idx() for slot in range(self.slots)]


def _scored(scoring: str, logits: Sequence[Float32], exist: Sequence[Boolean]) -> Sequence[Float32]:
    if scoring == "sigmoid":
        return [1.0 / (1.0 + cute.math.exp(-logit)) for logit in logits]
    if scoring == "none":
        return logits
    logits = [ptx.select(exists, logit, -math.inf) for exists, logit in zip(exist, logits, strict=True)]
    top = _score_of(warp.reduce_max(functools.reduce(cutlass.max, map(_rank, logits))))
    weights = [cute.math.exp(logit - top) for logit in logits]
    total = warp.reduce_float_sum(sum(weights[1:], weights[0]))
    return [weight / total for weight in weights]


def _rounded(dtype: torch.dtype, value: Float32) -> Float32:
    return value if dtype == torch.float32 else ptx.unpack(dtype, ptx.pack(dtype, value, value))[0]


def _rank(score: Float32) -> Int32:
    """Returns an integer that sorts as the score does, with NaN above all, and both zeros alike."""
    bits = score.bitcast(Int32)
    size = bits & 0x7FFFFFFF
    return ptx.select(size > 0x7F800000, Int32(_NAN), ptx.select(bits < 0, -size, size))


def _score_of(rank: Int32) -> Float32:
    return ptx.select(rank < 0, -rank | _TAKEN, rank).bitcast(Float32)


def _store_index(address: Int64, index: Int32, when: Boolean) -> None:
    ptx.store_global(address, [index, Int32(0)], when=when)
