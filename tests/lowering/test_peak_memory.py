"""Large buffers are made just before they are read, where that lowers the peak."""

from types import SimpleNamespace

import pytest

from cutlass_ops.lowering.patches import peak_memory

MIB = 1 << 20


def kernels(*table):
    """Stand-ins for Inductor's kernels, from rows of a name, the MiB that it makes, and the names that it reads."""
    made = {}
    for name, mib, reads in table:
        node = made[name] = object.__new__(peak_memory.SchedulerNode)
        node.label, readers = name, []
        node.buffer = SimpleNamespace(mpi_buffer=SimpleNamespace(size_free=mib * MIB, succ_nodes=readers))
        node.mpi_node = SimpleNamespace(
            size=mib * MIB, succ_nodes=readers, pred_buffers=[made[x].buffer for x in reads]
        )
        for other in reads:
            made[other].mpi_node.succ_nodes.append(node)
    return list(made.values())


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ([("w", 8, ""), ("a", 0, ""), ("b", 0, "a"), ("c", 0, "bw")], "abwc"),
        ([("w", 8, ""), ("a", 0, ""), ("b", 0, "aw"), ("c", 0, "bw")], "awbc"),  # to its first reader
        ([("v", 4, ""), ("w", 8, "v"), ("a", 0, ""), ("b", 0, "aw")], "avwb"),  # with what only it reads
        ([("v", 8, ""), ("w", 4, "v"), ("a", 0, ""), ("b", 0, "aw")], "vwab"),  # It frees more than it makes.
        ([("w", 8, ""), ("a", 0, "")], "wa"),  # An output has no reader.
    ],
)
def test_a_kernel_sinks(table, expected):
    assert "".join(node.label for node in peak_memory._sunk(kernels(*table))) == expected
