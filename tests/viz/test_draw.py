import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageSequence

import bibun as bb

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz's program dot is not installed")
SVG = "{http://www.w3.org/2000/svg}"
NAMES = ['say "hi"', "w[0]", "]", "<b>x</b> & y", "微分", "a\\N\\", "`**x**`", "{a|b}", "&amp;#35;", '")\nend']


@pytest.fixture
def abc():
    a, b, c = (bb.Variable(value, name=name) for name, value in zip("abc", (123.0, 321.0, 42.0), strict=True))
    return a, b, c, (a + b) * c


def labels(drawing):
    """The lines of each box, read back from the Mermaid source."""
    found = re.findall(r'^  n\d+\("([^"\n]*)"\):::\w+$', drawing.mermaid, re.MULTILINE)
    return [[re.sub(r"#(\d+);", lambda code: chr(int(code[1])), line) for line in each.split("<br>")] for each in found]


def facts(drawing):
    return {lines[0]: [line for line in lines if line.startswith(("value", "grad"))] for lines in labels(drawing)}


def test_boxes_and_arrows(abc):
    drawing = bb.draw(abc[-1])
    assert labels(drawing) == [[title, "float64"] for title in ("a", "b", "c", "add", "multiply")]
    expected = [("0", "3"), ("1", "3"), ("3", "4"), ("2", "4")]
    assert re.findall(r"n(\d) --> n(\d)", drawing.mermaid) == re.findall(r"n(\d) -> n(\d)", drawing.dot) == expected


def test_values_and_gradients_leave_grad_alone(abc):
    assert facts(bb.draw(abc[-1], values=True, gradients=True)) == {
        "a": ["value 123", "grad 42"],
        "b": ["value 321", "grad 42"],
        "c": ["value 42", "grad 444"],
        "add": ["value 444", "grad 42"],
        "multiply": ["value 18648", "grad 1"],
    }
    assert all(each.grad is None for each in abc)


def test_values_that_the_graph_dropped_are_computed_again_unless_an_input_has_changed():
    x = bb.Variable(2.0, name="x")
    y = -(x + 1)
    assert facts(bb.draw(y, values=True))["add"] == ["value 3"]
    x.data += 10
    assert facts(bb.draw(y, values=True)) == {"x": [], "1": [], "add": [], "negative": ["value -3"]}


def test_values_that_cannot_be_confirmed_are_marked():
    x = bb.Variable(2.0, name="x")
    y = (x + 1) - np.zeros(2)
    x.data += 10
    shown = facts(bb.draw(y, values=True))
    assert (shown["add"], shown["subtract"]) == (["value now 13"], ["value [3, 3]"])


def test_a_tape_with_its_names_values_and_gradients():
    def f(x, y):
        return np.sum(x * y)

    tape = bb.trace(f, np.array([1.0, 2.0]), np.array([3.0, 4.0]))
    assert labels(bb.draw(tape))[0] == ["x", "float64[2]"]
    shown = facts(bb.draw(tape, values=True, gradients=True))
    assert shown["x"] == ["value [1, 2]", "grad [3, 4]"]
    assert shown["sum"] == ["value 11", "grad 1"]


def test_a_tape_shows_what_a_captured_parameter_holds_now():
    w = bb.Parameter(2.0, name="w")
    tape = bb.trace(lambda x: x * w, 5.0)
    w.data += 1
    assert facts(bb.draw(tape, values=True, gradients=True))["w"] == ["value 3", "grad 5"]
    assert w.grad is None


def test_a_loop_and_a_layer():
    x = bb.Variable(np.ones((2, 3), np.float32), name="x")
    y = bb.scan(lambda carry, row: (carry * row, carry), x[0], bb.nn.Linear(3, 3)(x))[0]
    assert {"x", "matmul"} <= set(facts(bb.draw(y.sum(), values=True, gradients=True)))


def test_a_large_graph_is_cut_visibly():
    y = bb.Variable(1.0)
    for _ in range(20_000):
        y = np.sin(y)
    drawing = bb.draw(y, max_nodes=10, values=True, gradients=True)
    assert len(labels(drawing)) == 11
    assert labels(drawing)[0][0] == "… 19,991 more nodes"
    assert "n0 --> n1" in drawing.mermaid


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_mermaid(name):
    drawing = bb.draw(-bb.Variable(1.0, name=name))
    assert labels(drawing)[0][0] == name.replace("\n", " ")
    assert not set("`*&{|") & set(drawing.mermaid)


@needs_dot
def test_names_stay_text_in_svg():
    svg = ElementTree.fromstring(bb.draw(np.stack([bb.Variable(1.0, name=name) for name in NAMES])).svg)
    assert {name.replace("\n", " ") for name in NAMES} <= {text.text for text in svg.iter(f"{SVG}text")}


@needs_dot
@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_images(abc, tmp_path, suffix, start):
    bb.draw(abc[-1], tmp_path / f"graph.{suffix}")
    assert [path.read_bytes()[: len(start)] for path in tmp_path.iterdir()] == [start]


@needs_dot
def test_the_animated_svg_lights_boxes_forward_and_then_back(abc):
    svg = ElementTree.fromstring(bb.draw(abc[-1], animate=True)._repr_mimebundle_()["image/svg+xml"])
    lit = [
        (float(timing.get("keyTimes").split(";")[1]), group.find(f"{SVG}text").text)
        for group in svg.iter(f"{SVG}g")
        if group.get("class") == "node" and (timing := group.find(f"{SVG}animate")) is not None
    ]
    order = ["a", "b", "c", "add", "multiply"]
    assert [title for _, title in sorted(lit)] == order + order[::-1]


@needs_dot
def test_a_gif_has_a_frame_for_each_step(tmp_path):
    bb.draw(np.sin(bb.Variable(1.0)), tmp_path / "flow.gif")
    with Image.open(tmp_path / "flow.gif") as gif:
        assert len({frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(gif)}) == 5


def test_without_graphviz(abc, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, start in [("a.dot", "digraph"), ("a.mmd", "flowchart"), ("a.md", "```mermaid")]:
        bb.draw(abc[-1], tmp_path / name)
        assert (tmp_path / name).read_text().startswith(start)
    assert bb.draw(abc[-1])._repr_mimebundle_()["text/markdown"].startswith("```mermaid")
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        bb.draw(abc[-1], tmp_path / "a.png")
    assert not (tmp_path / "a.png").exists()


def test_bad_input(abc, tmp_path):
    with pytest.raises(ValueError, match=r"graph\.jpg.*\.svg"):
        bb.draw(abc[-1], tmp_path / "graph.jpg")
    with pytest.raises(ValueError, match="cannot hold an animation"):
        bb.draw(abc[-1], tmp_path / "graph.png", animate=True)
    with pytest.raises(ValueError, match="max_nodes"):
        bb.draw(abc[-1], max_nodes=0)
    with pytest.raises(TypeError, match=r"bb\.trace"):
        bb.draw(lambda x: x)
    assert not list(tmp_path.iterdir())


def test_a_name_is_not_taken_for_a_mermaid_statement():
    drawing = bb.draw(-bb.Variable(1.0, name="wind direction TB"))
    assert labels(drawing)[0][0] == "wind direction TB"
    assert not re.search(r"direction\s", drawing.mermaid)


@needs_dot
def test_an_image_too_large_to_lay_out_is_refused_but_its_source_is_not(tmp_path, monkeypatch):
    weight = state = bb.Variable(0.5)
    for _ in range(400):
        state = state * weight
    with pytest.raises(ValueError, match="has 401 and 80,600"):
        bb.draw(state, tmp_path / "graph.svg", max_nodes=1000)
    assert bb.draw(state, tmp_path / "graph.dot", max_nodes=1000).dot.count("->") == 800
    monkeypatch.setattr("bibun.viz.animation._MOST_PIXELS", 1000)
    with pytest.raises(ValueError, match="pixels a frame"):
        bb.draw(-weight, tmp_path / "graph.gif")
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]
