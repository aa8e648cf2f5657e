from tests.lowering.conftest import default_route, fresh_compiler  # noqa: F401
