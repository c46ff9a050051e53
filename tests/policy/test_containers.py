import pytest

from ray_slots.model.nodes import Slot
from ray_slots.policy import containers

GIB = 2**30


@pytest.mark.parametrize(
    ("shm", "store", "on_disk"),
    [(64 * GIB, 20 * GIB, False), (8 * GIB, 2 * GIB, False), (2**26, 2 * GIB, True)],
)
def test_object_stores_fit_a_container_with_less_shared_memory_than_its_host(shm, store, on_disk):
    slot = Slot("a/0", "a", ("0",), ("t",), object_store_memory=20 * GIB)
    fitted = containers.within_shm(slot, shm, host_shm=64 * GIB, nodes=4)
    assert (fitted.object_store_memory, fitted.store_on_disk) == (store, on_disk)


@pytest.mark.parametrize(
    ("runtime", "cdi", "hook", "has_gpus_flag", "options"),
    [
        (True, True, True, False, "--runtime=nvidia --env=NVIDIA_VISIBLE_DEVICES=all"),
        (True, False, True, True, "--runtime=nvidia"),
        (False, True, True, False, "--device=nvidia.com/gpu=all"),
        (False, False, True, False, "--gpus=all"),
        (False, True, True, True, ""),
        (False, False, False, False, ""),
    ],
)
def test_gpus_are_asked_for_in_a_way_that_the_host_offers(
    runtime, cdi, hook, has_gpus_flag, options
):
    offers = containers.GpuSupport(runtime, cdi, hook)
    assert containers.gpu_options(offers, has_gpus_flag) == options.split()
