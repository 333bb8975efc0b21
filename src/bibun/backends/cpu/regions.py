"""Merges sharded kernels into parallel regions: one fork and one join each, with no barrier inside."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bibun.backends.cpu.footprints import MemoryEffect, effects_of, shards_overlap
from bibun.lowering.arena import CACHED
from bibun.lowering.memory import Buffer, Foreign, Launch, Repeat, Step, all_steps, blocks_of, shards_of
from bibun.lowering.outlining import cycles_of

_LOOK_BACK = 4
"""How many phases early a step may run. Running it earlier keeps its result in memory for longer."""
_LONGEST_LOOP = 1 << 29
"""In cycles. A longer loop stays outside the regions, since Ctrl-C is not polled inside one."""


@dataclass
class ParallelRegion:
    shards: int
    steps: list[Step]

    @property
    def cycles(self) -> int:
        return int(sum(map(_cycles, self.steps)))


def reorder(steps: list[Step]) -> None:
    """Reorder a block into alternating serial and parallel phases, as few as its dependences allow."""
    for step in steps:
        for block in blocks_of(step):
            reorder(block)
    if not any(shards_of(step) > 1 for step in all_steps(steps)):
        return
    history: dict[Buffer, list[tuple[MemoryEffect, int]]] = defaultdict(list)
    phases: list[int] = []
    latest = checked = 0
    for step in steps:
        own, is_parallel = effects_of(step), _shards(step, None) > 1
        phase = latest - _LOOK_BACK
        # Checks stay in order, and before any indirect access or write to an argument.
        if not isinstance(step, Launch) or _needs_checks(step, own):
            phase = max(phase, checked)
        for effect in own:
            for earlier, then in reversed(history[effect.buffer]):
                if then >= phase and (effect.writes or earlier.writes):
                    phase = then + (2 if is_parallel and then % 2 and _shards_overlap(earlier, effect, None) else 0)
        phase = max(phase, 0)
        phase += phase % 2 != is_parallel
        for effect in own:
            entries = history[effect.buffer]
            entries[:] = [each for each in entries if each[1] >= latest - _LOOK_BACK and each != (effect, phase)]
            entries.append((effect, phase))
        phases.append(phase)
        latest, checked = max(latest, phase), checked if isinstance(step, Launch) else max(checked, phase)
    steps[:] = [steps[position] for position in sorted(range(len(steps)), key=phases.__getitem__)]


def in_regions(steps: Sequence[Step], offsets: dict[Buffer, int]) -> list[Step | ParallelRegion]:
    """Group consecutive sharded steps. A region ends where two shards could race, given the arena's `offsets`."""
    result: list[Step | ParallelRegion] = []
    seen: dict[Hashable, list[MemoryEffect]] = defaultdict(list)
    for step in steps:
        if (shards := _shards(step, offsets)) == 1:
            result.append(step)
            continue
        own, region = effects_of(step), result[-1] if result else None
        if isinstance(region, ParallelRegion) and not _conflicts(own, seen, offsets):
            region.shards = max(region.shards, shards)
            region.steps.append(step)
        else:
            result.append(ParallelRegion(shards, [step]))
            seen.clear()
        _remember(own, seen, offsets)
    return result


def _shards(step: Step, offsets: dict[Buffer, int] | None) -> int:
    """How many shards a step has. A loop is sharded as a whole if no two shards race, in any of its iterations."""
    if isinstance(step, Launch | Foreign):
        return shards_of(step)
    if not isinstance(step, Repeat) or not all(
        isinstance(each, Launch) and each.kernel.shards > 1 for each in step.body
    ):
        return 1
    kernels = [each.kernel for each in step.body if isinstance(each, Launch)]
    seen: dict[Hashable, list[MemoryEffect]] = defaultdict(list)
    _remember(own := effects_of(step), seen, offsets)
    if _cycles(step) > _LONGEST_LOOP or _conflicts(own, seen, offsets):
        return 1
    return max((kernel.shards for kernel in kernels), default=1)


def _cycles(step: Step) -> float:
    if isinstance(step, Repeat):
        return step.count * sum(map(_cycles, step.body))
    return cycles_of(step) if isinstance(step, Launch | Foreign) else 0


def _needs_checks(step: Launch, own: list[MemoryEffect]) -> bool:
    indexes = any(access.indirect for access in step.kernel.accesses)
    return indexes or any(effect.writes and effect.buffer.argument is not None for effect in own)


def _alias_class(buffer: Buffer, offsets: dict[Buffer, int] | None) -> Hashable:
    """The alias class of a buffer. Small ones alias only if they start at the same offset of the arena."""
    return buffer if offsets is None or buffer not in offsets else offsets[buffer] if buffer.size <= CACHED else None


def _remember(
    own: list[MemoryEffect], seen: dict[Hashable, list[MemoryEffect]], offsets: dict[Buffer, int] | None
) -> None:
    for effect in own:
        if effect not in (others := seen[_alias_class(effect.buffer, offsets)]):
            others.append(effect)


def _conflicts(
    own: list[MemoryEffect], seen: dict[Hashable, list[MemoryEffect]], offsets: dict[Buffer, int] | None
) -> bool:
    return any(
        (effect.writes or earlier.writes) and _shards_overlap(earlier, effect, offsets)
        for effect in own
        for earlier in seen[_alias_class(effect.buffer, offsets)]
    )


def _shards_overlap(one: MemoryEffect, other: MemoryEffect, offsets: dict[Buffer, int] | None) -> bool:
    bases = offsets or {}
    distance = other.offset + bases.get(other.buffer, 0) - one.offset - bases.get(one.buffer, 0)
    return shards_overlap(one.shards, other.shards, distance)
