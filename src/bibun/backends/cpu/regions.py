"""Gathers shared kernels into regions, through which each thread runs on its own without waiting for the others."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bibun.backends.cpu.footprints import Touch, cross, touches
from bibun.lowering.arena import CACHED
from bibun.lowering.memory import Buffer, Launch, Repeat, Step, all_steps, blocks_of

_LOOK_BACK = 4
"""How many phases early a step may run. Running it earlier keeps its result in memory for longer."""
_LONGEST_LOOP = 1 << 29
"""In cycles. A loop inside a region cannot be interrupted."""


@dataclass
class Region:
    parts: int
    steps: list[Step]

    @property
    def cycles(self) -> int:
        return int(sum(map(_cycles, self.steps)))


def reorder(steps: list[Step]) -> None:
    """Sort a block into phases, by turns of one thread and of several, with as few as its dependences allow."""
    for step in steps:
        for block in blocks_of(step):
            reorder(block)
    if not any(isinstance(step, Launch) and step.kernel.parts > 1 for step in all_steps(steps)):
        return
    history: dict[Buffer, list[tuple[Touch, int]]] = defaultdict(list)
    phases: list[int] = []
    latest = checked = 0
    for step in steps:
        own, is_shared = touches(step), _parts(step, None) > 1
        phase = latest - _LOOK_BACK
        # Errors come in their order, before any index is used and before any argument is overwritten.
        if not isinstance(step, Launch) or _needs_checks(step, own):
            phase = max(phase, checked)
        for touch in own:
            for earlier, then in reversed(history[touch.buffer]):
                if then >= phase and (touch.writes or earlier.writes):
                    phase = then + (2 if is_shared and then % 2 and _cross(earlier, touch, None) else 0)
        phase = max(phase, 0)
        phase += phase % 2 != is_shared
        for touch in own:
            entries = history[touch.buffer]
            entries[:] = [each for each in entries if each[1] >= latest - _LOOK_BACK and each != (touch, phase)]
            entries.append((touch, phase))
        phases.append(phase)
        latest, checked = max(latest, phase), checked if isinstance(step, Launch) else max(checked, phase)
    steps[:] = [steps[position] for position in sorted(range(len(steps)), key=phases.__getitem__)]


def in_regions(steps: Sequence[Step], offsets: dict[Buffer, int]) -> list[Step | Region]:
    """Cut the runs of shared steps wherever parts would meet in memory, now that buffers have their places."""
    result: list[Step | Region] = []
    seen: dict[Hashable, list[Touch]] = defaultdict(list)
    for step in steps:
        if (parts := _parts(step, offsets)) == 1:
            result.append(step)
            continue
        own, region = touches(step), result[-1] if result else None
        if isinstance(region, Region) and not _conflicts(own, seen, offsets):
            region.parts = max(region.parts, parts)
            region.steps.append(step)
        else:
            result.append(Region(parts, [step]))
            seen.clear()
        _remember(own, seen, offsets)
    return result


def _parts(step: Step, offsets: dict[Buffer, int] | None) -> int:
    """A loop is shared as a whole if its parts never meet, on any of its rounds."""
    if isinstance(step, Launch):
        return step.kernel.parts
    if not isinstance(step, Repeat) or not all(
        isinstance(each, Launch) and each.kernel.parts > 1 for each in step.body
    ):
        return 1
    kernels = [each.kernel for each in step.body if isinstance(each, Launch)]
    seen: dict[Hashable, list[Touch]] = defaultdict(list)
    _remember(own := touches(step), seen, offsets)
    if _cycles(step) > _LONGEST_LOOP or _conflicts(own, seen, offsets):
        return 1
    return max((kernel.parts for kernel in kernels), default=1)


def _cycles(step: Step) -> float:
    if isinstance(step, Repeat):
        return step.count * sum(map(_cycles, step.body))
    return step.kernel.cycles if isinstance(step, Launch) else 0


def _needs_checks(step: Launch, own: list[Touch]) -> bool:
    indexes = any(access.via is not None for access in step.kernel.accesses)
    return indexes or any(touch.writes and touch.buffer.argument is not None for touch in own)


def _place(buffer: Buffer, offsets: dict[Buffer, int] | None) -> Hashable:
    """Buffers that may share memory have one key. A small one shares only with those that start where it does."""
    return buffer if offsets is None or buffer not in offsets else offsets[buffer] if buffer.size <= CACHED else None


def _remember(own: list[Touch], seen: dict[Hashable, list[Touch]], offsets: dict[Buffer, int] | None) -> None:
    for touch in own:
        if touch not in (others := seen[_place(touch.buffer, offsets)]):
            others.append(touch)


def _conflicts(own: list[Touch], seen: dict[Hashable, list[Touch]], offsets: dict[Buffer, int] | None) -> bool:
    return any(
        (touch.writes or earlier.writes) and _cross(earlier, touch, offsets)
        for touch in own
        for earlier in seen[_place(touch.buffer, offsets)]
    )


def _cross(one: Touch, other: Touch, offsets: dict[Buffer, int] | None) -> bool:
    bases = offsets or {}
    distance = other.offset + bases.get(other.buffer, 0) - one.offset - bases.get(one.buffer, 0)
    return cross(one.parts, other.parts, distance)
