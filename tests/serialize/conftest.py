import pytest

import opreg


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.opreg"


@pytest.fixture
def reloaded(path):
    def reloaded(graph):
        graph.save(path)
        return opreg.Graph.load(path)

    return reloaded
