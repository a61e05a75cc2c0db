import re
from xml.etree import ElementTree

import numpy as np

import opreg
from tests.compile.programs import inc

NASTY = '</text><script>"&amp;\\N\x00\n]; x [label=<b>'


def example():
    dense = opreg.leaf("pictures::dense", lambda x: x * 2)

    def step(x):
        inc(x[1:])
        return dense(x) + inc.functional(x)

    return opreg.capture(step)(np.ones(3))


def texts(svg):
    return [element.text or "" for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_leaves_writes_and_copies_are_marked():
    graph = example()
    for picture in (graph.to_dot(), graph.to_svg(), graph._repr_svg_()):
        assert picture.count("leaf, test_visualize.py") == 1
        assert picture.count("write, test_visualize.py") == 3
        assert picture.count("copy: its old value is used later") == 1


def test_the_edges_are_the_uses():
    graph = opreg.capture(lambda x, n: (x[: n.item()] * 2, x))(np.ones(3), np.array(1))
    dot = graph.to_dot()
    labels = dict(re.findall(r'(n\d+) \[label="([^ :]+)', dot))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)}
    assert edges == {
        *[("n", "u0"), ("u0", "%0"), ("x", "%0")],
        *[("%0", "%1"), ("%1", "return"), ("x", "return")],
    }


def test_a_users_strings_stay_text():
    op = opreg.define("pictures::tag(Tensor x, str tag) -> ()")

    def fn(inputs):
        op(inputs[NASTY], NASTY)

    fn.__name__ = NASTY
    graph = opreg.capture(fn)({NASTY: np.ones(1)})
    svg = ElementTree.fromstring(graph.to_svg())
    assert {element.tag.partition("}")[2] for element in svg} == {"title", "rect", "text", "path"}
    assert sum("<script>" in text for text in texts(graph.to_svg())) == 2
    outside_strings = re.sub(r'"(\\.|[^"\\\n])*"', "S", graph.to_dot())
    assert outside_strings.splitlines()[2:] == [
        *["  n0 [label=S, fillcolor=S];", "  n1 [label=S, fillcolor=S];", "  n0 -> n1;"],
        *["  n2 [label=S, fillcolor=S];", "}"],
    ]
    assert "&amp;amp;" in graph.to_dot()


def test_a_notebook_gets_the_start_of_a_large_graph():
    def fn(x):
        for _ in range(1000):
            x = x + 1
        return x

    graph = opreg.capture(fn)(np.ones(1))
    assert "... and 702 more" in texts(graph._repr_svg_())
    assert "return %999" in texts(graph.to_svg())
