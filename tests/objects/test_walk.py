"""The orders in which the one walker meets a graph that has a shared part and a cycle."""

from gpupickle.objects.walk import met_and_finished, reach

EDGES = {0: [1, 2], 1: [3], 2: [3, 4], 3: [0], 4: [], 5: [4]}


def test_reach_gives_each_value_once_and_the_nearest_first():
    assert reach([0], EDGES.get, key=int) == [0, 1, 2, 3, 4]
    assert reach([5, 3, 5], EDGES.get, key=int) == [5, 3, 4, 0, 1, 2]


def test_a_value_is_finished_after_its_parts():
    nodes = {number: [number] for number in EDGES}
    met, finished = met_and_finished([nodes[0], nodes[5]], lambda x: map(nodes.get, EDGES[x[0]]))
    assert [node[0] for node in met] == [0, 1, 3, 2, 4, 5]
    assert [node[0] for node in finished] == [3, 1, 4, 2, 0, 5]


def test_a_chain_may_be_longer_than_the_recursion_limit():
    assert len(reach([0], lambda number: [number + 1] * (number < 9_999), key=int)) == 10_000
