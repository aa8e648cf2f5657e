import pytest

from cutlass_ops.utils.errors import first_line


@pytest.mark.parametrize(
    "error, line",
    [
        (RuntimeError("\nno kernel\nfor this card"), "no kernel"),
        (AssertionError(), "AssertionError"),
        ("timed out\nafter 3 s", "timed out"),
        ("", ""),
    ],
)
def test_first_line(error, line):
    assert first_line(error) == line
