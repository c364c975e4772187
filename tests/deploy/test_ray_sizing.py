import sys

import pytest

import rollpool as rp
from rollpool.ray.sizing import Sizer


def test_nodes_grow_at_once_and_shrink_after_a_lull():
    sizer = Sizer(rp.Elastic(1, 5, idle_s=10), workers_per_node=4)
    demands = {0: 0, 1: 9, 2: 100, 3: 5, 11: 0, 12: 0, 13: 0}
    assert [sizer.decide(demand, now) for now, demand in demands.items()] == [1, 3, 5, 5, 5, 2, 1]


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(rp.UsageError, match=r"\[ray\]"):
        rp.Pool(nodes=2)


@pytest.mark.parametrize("nodes", [0, True, "2", 1.5])
def test_a_bad_number_of_nodes_is_named(nodes):
    with pytest.raises(rp.UsageError, match="nodes must be"):
        rp.Pool(nodes=nodes)


def test_ray_options_need_nodes():
    with pytest.raises(rp.UsageError, match="ray_options"):
        rp.Pool(ray_options={"num_gpus": 1})
