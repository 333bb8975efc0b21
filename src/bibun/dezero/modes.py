"""The book's two switches, and the rule for state that is made on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bibun.ops import levels, recording
from bibun.tape.tracing import NeedsRealCall, user_site

_training: ContextVar[bool] = ContextVar("training", default=True)


class Configuration:
    """The switches belong to a thread or task. `enable_backprop` is the one that `bb.no_grad` turns off."""

    @property
    def train(self) -> bool:
        return _training.get()

    @train.setter
    def train(self, value: bool) -> None:
        _training.set(bool(value))

    @property
    def enable_backprop(self) -> bool:
        return levels.paused() < 0

    @enable_backprop.setter
    def enable_backprop(self, value: bool) -> None:
        levels.set_recording(value)


Config = Configuration()
no_grad = levels.no_grad


@contextmanager
def using_config(name: str, value: Any) -> Iterator[None]:
    if name == "enable_backprop":
        with levels.pause(-1) if value else no_grad():
            yield
        return
    earlier = getattr(Config, name)
    setattr(Config, name, value)
    try:
        yield
    finally:
        setattr(Config, name, earlier)


def test_mode() -> Any:
    """Within this block dropout does nothing, and batch normalization uses its running statistics."""
    return using_config("train", False)


test_mode.__test__ = False  # type: ignore[attr-defined]  # Or pytest would collect it wherever it is imported.


def is_tracing() -> bool:
    return recording.running_trace() is not None


def before_making_state(what: str) -> None:
    """Stop a trace, so that `bb.compile` runs this call eagerly and the state is made, and drawn, exactly once."""
    trace = recording.running_trace()
    if trace is not None and not (trace.observer and trace.observer.has_run()):
        raise NeedsRealCall(f"{what} is made on first use. Run the step once without compiling it.", user_site())
