"""Uses an installed bibun as a newcomer does. It runs in the Python under test, in a folder named for its system.

Its arguments are the README, a folder of checkpoints that the systems pass on, and "first" or "again".
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import bibun as bb


def command(*arguments: str) -> dict:
    return json.loads(subprocess.check_output([sys.executable, "-m", "bibun.cli", *arguments, "--json"]))


def run_the_commands() -> None:
    for problem in command("demo", "--steps", "1000")["problems"].values():
        assert np.isclose(problem["compiled"]["loss"], problem["eager"]["loss"], rtol=0.05), problem
    x = np.linspace(0, 10, 300)
    np.savetxt("試料 1.txt", np.c_[x, 5 * np.exp(-((x - 4) ** 2)) + np.random.default_rng(0).normal(0, 0.05, 300)])
    (spectrum,) = command("peaks", "試料 1.txt", "--plot", "図 1.png")
    (peak,) = spectrum["peaks"]
    assert abs(peak["center"] - 4) < 0.02, peak
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("bibun-demo.png", "図 1.png"))


def train_and_exchange(readme: Path, system: str, checkpoints: Path) -> list[str]:
    """Run the README's step and save its state. Then resume each system's checkpoint, and get that system's losses."""
    page: dict = {"__name__": "readme"}
    exec("".join(re.findall(r"```python\n(.*?)```", readme.read_text("utf-8"), re.DOTALL)), page)
    assert page["step"].executables and page["loss"] < 1
    batch = page["images"][::-1].copy(), page["labels"]

    def losses(batch: tuple) -> list[float]:
        return [float(page["step"](*batch)) for _ in range(3)]

    bb.save({"model": page["model"], "optimizer": page["opt"], "batch": batch}, checkpoints / f"{system}.safetensors")
    (checkpoints / f"{system}.json").write_text(json.dumps(losses(batch)))
    paths = sorted(checkpoints.glob("*.safetensors"))
    for path in paths:
        state = bb.load(path)
        page["model"].load_state_dict(state["model"])
        page["opt"].load_state_dict(state["optimizer"])
        np.testing.assert_allclose(losses(state["batch"]), json.loads(path.with_suffix(".json").read_text()), rtol=1e-4)
    return [path.stem for path in paths]


if __name__ == "__main__":
    readme, checkpoints, system = Path(sys.argv[1]), Path(sys.argv[2]), Path.cwd().name
    assert not Path(bb.__file__).is_relative_to(readme.parent / "src"), "this is the clone, not the installed wheel"
    if sys.argv[3] == "first":
        run_the_commands()
    resumed = ", ".join(train_and_exchange(readme, system, checkpoints))
    print(f"demo, peaks --plot and the README's step ran; resumed checkpoints from {resumed}")
