"""The hooks by which an optimizer states its method, and the data that they work on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

from bibun.eager.updates import Updates
from bibun.ops.primitive import Value
from bibun.optim.groups import ParameterGroup, State, checked


class UpdateRule:
    """The half of `Optimizer` that stepping and loading call. `Optimizer` adds the methods that users call."""

    scalars: ClassVar[dict[str, float]] = {}
    """The numbers that each parameter keeps, and their starts. `coefficients` returns their next values too."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        self.defaults = {name: checked(name, value) for name, value in defaults.items()}
        self.state: State = defaultdict(dict)
        self.param_groups: list[ParameterGroup] = []
        self._updates = Updates()

    @staticmethod
    def buffers(settings: Mapping[str, Any]) -> dict[str, float]:
        """The arrays that each parameter needs, and the value that each starts from."""
        return {}

    def check_group(self, settings: Mapping[str, Any]) -> None:
        """Raise if the method cannot take a new group with these settings and parameters."""

    def counts_steps(self, settings: Mapping[str, Any]) -> bool:
        return False

    def decouples_decay(self, settings: Mapping[str, Any]) -> bool:
        """Whether `update` applies the weight decay itself. Otherwise it is added to the gradient."""
        return bool(settings.get("decoupled_weight_decay"))

    def coefficients(self, group: ParameterGroup, steps: Value) -> dict[str, Value]:
        """This step's numbers, in float64. `steps`, if it counts them, has an entry for each parameter."""
        raise NotImplementedError

    def update(
        self, value: Value, gradient: Value, state: dict[str, Value], settings: Mapping[str, Any], c: dict[str, Value]
    ) -> None:
        """Change one parameter's `value` and `state` in place, using the coefficients `c`."""
        raise NotImplementedError

    def _declares_state(self) -> bool:
        """False for a subclass that only has a `step` of its own, and may keep anything in `state`."""
        return type(self).update is not UpdateRule.update
