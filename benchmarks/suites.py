"""Which cases are run together, by whom, and against which targets."""

from dataclasses import dataclass, field

from benchmarks.cases import Epoch, FirstCalls, Import, LargeSteps, Loop, PeakMemory, Steps
from benchmarks.expressions import EXPRESSIONS
from benchmarks.generator import generate, generate_medium
from benchmarks.layers import LAYERS
from benchmarks.transforms import EXAMPLES
from benchmarks.workloads import MEDIUM, WORKLOADS

PEERS = ("torch", "torch-compile", "jax")
COMPILED = ("bibun", "bibun-bare")
EAGER = ("bibun-eager", "bibun-bare-eager")
_TARGETS = dict(zip(WORKLOADS, (5, 5, 5, 2.2, 1.3, 6, 2.6, 3.5, 2.6), strict=True))


@dataclass(frozen=True)
class Comparison:
    """One table. A ratio is the best peer's value over ours, so more is better, and a target is its least value."""

    title: str
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    target: float | None = None
    targets: dict[str, float] = field(default_factory=dict)
    """Targets of single cases, which come before `target`."""
    mean_target: float | None = None


@dataclass(frozen=True)
class Suite:
    cases: list
    comparisons: list[Comparison]
    unit: str = "µs"
    isolated: bool = False
    """Each case needs a new process."""
    rounds: int = 3
    budget: float = 0.3
    """Seconds for one measurement."""

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.comparisons for name in each.ours + each.peers))


def make_suites(seed: int, count: int) -> dict[str, Suite]:
    nine = WORKLOADS.values()
    return {
        "steps": Suite(
            [Steps(each) for each in nine],
            [
                Comparison("A compiled training step", COMPILED, PEERS, targets=_TARGETS, mean_target=3.5),
                Comparison("An eager training step", EAGER, ("torch",), 0.4, mean_target=0.9),
            ],
        ),
        "loop": Suite(
            [Loop(WORKLOADS["sine"])], [Comparison("A step among 10,000 in one compiled loop", COMPILED, ("jax",), 2)]
        ),
        "first": Suite(
            [FirstCalls(each) for each in nine],
            [Comparison("The first three calls, with nothing cached", COMPILED, ("jax",), 2)],
            unit="ms",
            isolated=True,
            rounds=1,
        ),
        "import": Suite([Import()], [Comparison("Import", ("bibun",), ("numpy",), 1 / 1.5)], unit="ms", rounds=2),
        "memory": Suite(
            [PeakMemory(WORKLOADS["mlp-m"])],
            [Comparison("Peak memory of a training process", COMPILED, ("torch", "jax"), 2)],
            unit="MB",
            isolated=True,
            rounds=1,
        ),
        "generated": Suite(
            [Steps(each) for each in generate(seed, count)],
            [Comparison(f"Generated models, seed {seed}", COMPILED, PEERS, 1, mean_target=4)],
            rounds=2,
            budget=0.2,
        ),
        "medium": Suite(
            [LargeSteps(each) for each in (*MEDIUM.values(), *generate_medium(seed, count // 4))],
            [Comparison(f"Medium models, with those of seed {seed}", ("bibun",), ("torch",), 1.1, mean_target=1.6)],
            rounds=2,
            budget=0.6,
        ),
        "expressions": Suite(
            EXPRESSIONS, [Comparison("Large plain expressions", ("bibun",), ("numpy",), 0.9)], unit="ms", rounds=2
        ),
        "loader": Suite(
            [Epoch(WORKLOADS["mlp-m"])],
            [Comparison("An epoch through the DataLoader", ("bibun",), ("steps-alone",), 1 / 1.25)],
            unit="ms",
            rounds=2,
        ),
        "layers": Suite(
            LAYERS,
            [
                Comparison("Layers, forward and backward, compiled", ("bibun",), ("torch",), 1),
                Comparison("Layers, forward and backward, eager", ("bibun-eager",), ("torch",)),
            ],
            rounds=2,
            budget=0.08,
        ),
        "examples": Suite(
            EXAMPLES, [Comparison("The examples, compiled", ("bibun",), ("jax",), 1)], rounds=2, budget=0.2
        ),
    }


DEFAULT_SUITES = ["steps", "loop", "first", "import", "memory"]
