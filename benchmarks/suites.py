"""Which cases are run together, and by whom."""

from dataclasses import dataclass

from benchmarks.cases import Epoch, FirstCalls, Import, LargeSteps, Loop, PeakMemory, Steps
from benchmarks.expressions import EXPRESSIONS
from benchmarks.generator import generate, generate_medium
from benchmarks.layers import LAYERS
from benchmarks.transforms import EXAMPLES
from benchmarks.workloads import MEDIUM, WORKLOADS

PEERS = ("torch", "torch-compile", "jax")
COMPILED = ("bibun", "bibun-bare")
EAGER = ("bibun-eager", "bibun-bare-eager")


@dataclass(frozen=True)
class Comparison:
    """One table. A ratio is the best peer's value over ours, so more is better."""

    title: str
    ours: tuple[str, ...]
    peers: tuple[str, ...]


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
                Comparison("A compiled training step", COMPILED, PEERS),
                Comparison("An eager training step", EAGER, ("torch",)),
            ],
        ),
        "loop": Suite(
            [Loop(WORKLOADS["sine"])], [Comparison("A step among 10,000 in one compiled loop", COMPILED, ("jax",))]
        ),
        "first": Suite(
            [FirstCalls(each) for each in nine],
            [Comparison("The first three calls, with nothing cached", COMPILED, ("jax",))],
            unit="ms",
            isolated=True,
            rounds=1,
        ),
        "import": Suite([Import()], [Comparison("Import", ("bibun",), ("numpy",))], unit="ms", rounds=2),
        "memory": Suite(
            [PeakMemory(WORKLOADS["mlp-m"])],
            [Comparison("Peak memory of a training process", COMPILED, ("torch", "jax"))],
            unit="MB",
            isolated=True,
            rounds=1,
        ),
        "generated": Suite(
            [Steps(each) for each in generate(seed, count)],
            [Comparison(f"Generated models, seed {seed}", COMPILED, PEERS)],
            rounds=2,
            budget=0.2,
        ),
        "medium": Suite(
            [LargeSteps(each) for each in (*MEDIUM.values(), *generate_medium(seed, count // 4))],
            [Comparison(f"Medium models, with those of seed {seed}", ("bibun",), ("torch",))],
            rounds=2,
            budget=0.6,
        ),
        "expressions": Suite(
            EXPRESSIONS, [Comparison("Large plain expressions", ("bibun",), ("numpy",))], unit="ms", rounds=2
        ),
        "loader": Suite(
            [Epoch(WORKLOADS["mlp-m"])],
            [Comparison("An epoch through the DataLoader", ("bibun",), ("steps-alone",))],
            unit="ms",
            rounds=2,
        ),
        "layers": Suite(
            LAYERS,
            [
                Comparison("Layers, forward and backward, compiled", ("bibun",), ("torch",)),
                Comparison("Layers, forward and backward, eager", ("bibun-eager",), ("torch",)),
            ],
            rounds=2,
            budget=0.08,
        ),
        "examples": Suite(EXAMPLES, [Comparison("The examples, compiled", ("bibun",), ("jax",))], rounds=2, budget=0.2),
    }


DEFAULT_SUITES = ["steps", "loop", "first", "import", "memory"]
