"""Runs Hopper's launchers on the property tests' cases without a GPU, and counts the kernels that they ask for.

    CUTLASS_OPS_PROPERTY_CASES=5000 python -m tests.property.dry_run [--compile]

With `--compile` they go into the cache, so that a GPU need not wait for them.
"""

import collections
import sys

from cutlass_ops.kernels.runtime import compiler
from tests.kernels.dry_run import launches_on
from tests.property.cases import OPS, VARIANTS, cases_of


def specs_of(case):
    with launches_on() as launches:
        try:
            OPS[case.op].public(**case.inputs)
        except Exception as error:
            error.add_note(str(case))
            raise
    return [launch.spec for launch in launches]


def main():
    kernels, cases = collections.defaultdict(dict), collections.Counter()
    for variant in VARIANTS:
        for case in cases_of(variant):
            kernels[case.op] |= dict.fromkeys(specs_of(case))
            cases[case.op] += 1
    for op, specs in kernels.items():
        print(f"{op}: {cases[op]} cases, {len(specs)} kernels")
    distinct = dict.fromkeys(spec for specs in kernels.values() for spec in specs)
    print(f"in all: {cases.total()} cases, {len(distinct)} kernels", flush=True)
    for spec in distinct if "--compile" in sys.argv else ():
        compiler.build(spec)


if __name__ == "__main__":
    main()
