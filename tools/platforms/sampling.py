"""A pytest plugin for slow emulators. It keeps the tests nearest to the processor, and a fixed sample of the rest."""

import zlib

_WHOLE = {"test_elementwise_code.py", "test_native_guards.py", "test_object_layouts.py", "test_runtime.py"}
_ONE_IN = 20


def pytest_collection_modifyitems(items: list) -> None:
    items[:] = [item for item in items if item.path.name in _WHOLE or zlib.crc32(item.nodeid.encode()) % _ONE_IN == 0]
