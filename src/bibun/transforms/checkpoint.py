"""Trading time for memory in reverse mode."""

from collections.abc import Callable, Sequence
from typing import Any

from bibun import dialect
from bibun.autodiff.boundaries import fresh
from bibun.custom.attributes import is_array
from bibun.custom.recording import run_recording
from bibun.custom.rules import Rematerialized
from bibun.ops.primitive import Wrapper
from bibun.ops.views import as_scalar
from bibun.tape.tracing import Traced
from bibun.transforms.arguments import FlatFunction, Partition, function_transform
from bibun.trees import flatten


@function_transform
def checkpoint(fun: Callable[..., Any], *, static_argnums: int | Sequence[int] = ()) -> Callable[..., Any]:
    """The same function, whose intermediate floats are computed again in the backward pass instead of being kept.

    Its Python code runs only once a call, on real values: random draws are reused, and writes to state are not
    repeated. For that reason no argument needs to be static, and `static_argnums` has no effect.
    """

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        tree = Partition(
            (args, kwargs), lambda x: is_array(x) and x.dtype.kind in "fc" and not getattr(x, "weak", False)
        )

        def on_floats(floats: list[Any]) -> Any:
            args, kwargs = tree.rebuild(floats)
            return None, dialect.call(fun, *args, **kwargs)  # As an aux, the result may hold anything.

        flat = FlatFunction(on_floats, flatten(tree.chosen)[1], True, "checkpoint")
        plain: list[bool] = []
        scalars: list[bool] = []

        def noting(*floats: Any) -> Sequence[Any]:
            found = flat(*floats)
            # A scalar that is traced below the Variables is NumPy's eagerly, and gets no graph then either.
            plain.extend(isinstance(y, Traced) and y.level < 0 and y.is_scalar for y in found)
            scalars.extend(isinstance(y, Wrapper) and y.is_scalar for y in found)
            return found

        results, tape, operands = run_recording(noting, tree.chosen)
        primitive = Rematerialized("checkpoint", len(results), lambda *values: tape.replay(values))
        choices = zip(plain, results, primitive(*results, *operands), strict=True)
        copies = (fresh(bare if flag else attached, "K") for flag, bare, attached in choices)
        return flat.aux.rebuild(as_scalar(y) if flag else y for y, flag in zip(copies, scalars, strict=True))

    return checkpointed
