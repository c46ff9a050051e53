import pytest
from ray._private import services
from ray.exceptions import RaySystemError

from ray_slots.ray_compat import ray_node


@pytest.mark.contract("long-cuts")
def test_ray_start_asks_a_silent_head_again_and_other_errors_stay_rays(monkeypatch):
    errors = iter([RaySystemError("Failed to connect to GCS"), RuntimeError("no such node")])

    def get_node(address, node_id):
        if error := next(errors, None):
            raise error
        return {"node_id": node_id}

    monkeypatch.setattr(services, "get_node", get_node)
    ray_node.outlast_a_cut()
    with pytest.raises(RuntimeError):
        services.get_node("head", "a")
    assert services.get_node("head", "a") == {"node_id": "a"}
