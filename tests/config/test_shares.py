"""How a host is divided among its slots, and what their types advertise."""

import pytest

from ray_slots.config.generating import cluster_file
from ray_slots.config.reading import cluster, node_types, slots
from ray_slots.errors import ConfigError
from ray_slots.model.hardware import Facts, Gpu
from ray_slots.policy import visibility
from testbed.files import written

GIB = 2**30
RAY = {"head_node_type": "head", "max_workers": 64, "worker_start_ray_commands": ["ray start"]}


def host(*names, shm=400 * GIB, **more):
    gpus = tuple(Gpu(index, f"GPU-{index}abc", name) for index, name in enumerate(names))
    return {"a": Facts(32, 400 * GIB, shm, gpus=gpus, **more)}


def test_types_advertise_their_least_share_and_what_the_user_wrote_wins():
    entries = [{"gpus": "0-1", "types": "t"}, {"gpus": 2, "types": ["t", "u"], "cpus": 3}]
    fleet = cluster.complete(written(*entries)).fleet
    facts = host("NVIDIA A100", "NVIDIA A100", "Tesla T4", "Tesla T4")
    given = {"t": {"min_workers": 1, "max_workers": 64}, "u": {"resources": {"CPU": 2}}}
    types = node_types.derive(fleet, facts, given, RAY)
    assert types["t"]["resources"] == {"GPU": 1, "t": 1, "CPU": 3, "memory": 70 * GIB}
    assert (types["t"]["min_workers"], types["t"]["max_workers"]) == (1, 3)
    assert types["u"]["resources"].items() >= {"CPU": 2, "accelerator_type:T4": 1}.items()
    shares = [(s.cpus, s.object_store_memory) for s in slots.fleet_slots(fleet, facts)["a"]]
    assert shares == [(8, 30 * GIB), (8, 30 * GIB), (3, 30 * GIB)]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "GeForce-RTX-4090"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("Tesla T4", "T4"),
    ],
)
@pytest.mark.contract("gpu-names")
def test_a_model_has_rays_name(model, name):
    types = node_types.derive(cluster.complete(written()).fleet, host(model), {}, RAY)
    assert types["t"]["resources"][f"accelerator_type:{name}"] == 1
    assert types["t"]["labels"]["ray.io/accelerator-type"] == name


def test_gpu_slots_share_what_the_others_leave():
    prep = {"count": 2, "cpus": 12, "memory": "20GiB", "object_store_memory": "10GiB"}
    fleet = cluster.complete(
        written({**prep, "types": "prep"}, {"gpus": "all", "types": "t"})
    ).fleet
    found = slots.fleet_slots(fleet, host("T4", "T4"))["a"]
    assert [slot.cpus for slot in found] == [12, 12, 4, 4]
    assert sum(slot.memory + slot.object_store_memory for slot in found) == 400 * GIB


def test_a_host_with_no_gpu_slot_needs_no_driver_and_is_shared_equally():
    fleet = cluster.complete(written({"count": 4, "types": "prep"})).fleet
    assert not fleet.hosts["a"].settings.check_gpus
    assert [slot.cpus for slot in slots.fleet_slots(fleet, host())["a"]] == [8] * 4


@pytest.mark.parametrize(("shm", "on_disk"), [(64 * 2**20, True), (0, True), (GIB, False)])
def test_object_stores_fit_in_shared_memory_or_leave_it(shm, on_disk):
    fleet, facts = cluster.complete(written({"gpus": "0-1", "types": "t"})).fleet, host(shm=shm)
    found = [*slots.fleet_slots(fleet, facts)["a"], slots.head_slot(fleet, facts["a"])]
    assert [slot.store_on_disk for slot in found] == [on_disk] * 3
    assert sum(slot.object_store_memory for slot in found) <= (6 * GIB if on_disk else shm)


@pytest.mark.parametrize(
    ("variable", "indices"),
    [(None, [0, 1, 2]), ("2,0", [0, 2]), ("GPU-1", [1]), ("0,-1,2", [0]), ("", []), ("GPU-", [])],
)
def test_all_means_the_gpus_that_cuda_would_show(variable, indices):
    facts = host("T4", "T4", "T4", visible_devices=variable)["a"]
    assert [gpu.index for gpu in visibility.offered(facts)] == indices
    assert bool(visibility.problem(facts)) is (not indices)


@pytest.mark.parametrize(("order", "is_clear"), [(None, False), ("PCI_BUS_ID", True)])
def test_an_index_among_different_models_is_ambiguous(order, is_clear):
    facts = host("T4", "A100", visible_devices="0", device_order=order)["a"]
    assert (visibility.problem(facts) is None) is is_clear


def test_what_preloads_may_take_is_not_shared_out():
    def shared_out(**provider):
        fleet = cluster.complete(written({"gpus": "0-1", "types": "t"}, **provider)).fleet
        found = slots.fleet_slots(fleet, host("Tesla T4", "Tesla T4"))["a"]
        return sum(slot.memory + slot.object_store_memory for slot in found) // GIB

    assert shared_out(preload_memory="40GiB") == 400
    assert shared_out(preload={"t": "torch"}) == 300
    assert shared_out(preload={"t": "torch"}, preload_memory="40GiB") == 360


@pytest.mark.parametrize(
    ("command", "resources", "labels"),
    [
        ("ray start --resources='{\"licence\": 1}'", {"licence": 1}, {}),
        ("ray start --resources '{\"a\": 0.5}' --num-cpus=16", {"a": 0.5, "CPU": 16}, {}),
        ("ray start --labels=rack=r1,row=2", {}, {"rack": "r1", "row": "2"}),
        ('ray start --labels=\'{"rack": "r1"}\'', {}, {"rack": "r1"}),
        ('ray start --resources="$MINE" --num-cpus=$(nproc)', {}, {}),
        ("test -e x && ray start --resources='{\"a\": 1}' || ray start", {}, {}),
    ],
)
def test_a_type_has_what_its_start_command_advertises(command, resources, labels):
    plain = cluster.complete(written()).config["available_node_types"]["t"]
    config = cluster.complete(written(top={"worker_start_ray_commands": [command]})).config
    entry = config["available_node_types"]["t"]
    assert entry["resources"] == {**plain["resources"], **resources}
    assert entry["labels"] == {**plain["labels"], **labels}


def sizes(gpus="0-3", widths=(2, 4)):
    wider = [{"gpus": gpus, "gpus_per_slot": each, "types": f"t-{each}"} for each in widths]
    return [{"gpus": gpus, "types": "t"}, *wider]


def test_a_joined_slot_has_the_shares_of_its_gpus():
    fleet = cluster.complete(written(*sizes())).fleet
    found = {s.name: s for s in slots.fleet_slots(fleet, host(*"AAAA"))["a"]}
    shares = [(s.cpus, s.memory, s.is_joined) for s in map(found.get, ("a/3", "a/2+3"))]
    assert shares == [(8, 70 * GIB, False), (16, 140 * GIB, True)]
    assert set(found["a/2+3"].overlaps) == {"a/2", "a/3", "a/0+1+2+3"}


def linked(pairs, numa):
    """Eight GPUs, with NVLink between these, and on NUMA nodes of this many."""
    peers = {**dict(pairs), **{b: a for a, b in pairs}}
    gpus = tuple(
        Gpu(n, f"GPU-{n}", cpus=(n // numa,), bus=f"b{n}", nvlinks=(f"b{peers.get(n)}",))
        for n in range(8)
    )
    return Facts(32, 400 * GIB, 400 * GIB, gpus=gpus)


def test_counted_sizes_follow_nvlink_and_then_numa():
    facts = linked([(0, 3), (1, 2), (4, 6), (5, 7)], numa=4)
    fleet = cluster.complete(written(*sizes("all", (2, 4, 8)))).fleet
    found = ["".join(sorted(s.gpus)) for s in slots.fleet_slots(fleet, {"a": facts})["a"]]
    assert sorted(found[8:]) == ["0123", "01234567", "03", "12", "4567", "46", "57"]


@pytest.mark.parametrize(("count", "gpus"), [(1, []), (3, ["0-2"])])
def test_a_host_with_several_gpus_gets_an_entry_that_joins_them(count, gpus):
    found = cluster_file.joining_all(host(*"A" * count)["a"], "t")
    assert found == [{"gpus": each, "gpus_per_slot": "any", "types": "t-wide"} for each in gpus]


@pytest.mark.parametrize("gpus", ["0-6", "all"])
def test_only_gpus_of_one_model_are_joined(gpus):
    entries = {"gpus": gpus, "types": "t"}, cluster_file.joining(gpus, "t")
    fleet = cluster.complete(written(*entries)).fleet
    found = slots.fleet_slots(fleet, host(*"ABABAAC"))["a"][7:]
    assert [(slot.name, "".join(slot.gpus)) for slot in found] == [
        ("a/wide-0", "0245"),
        ("a/wide-1", "0245"),
        ("a/wide-2", "13"),
    ]


def test_any_needs_slots_of_one_gpu_and_suits_no_stage():
    narrow, wide = {"gpus": "0-2", "types": "t"}, cluster_file.joining("0-3", "t")
    with pytest.raises(ConfigError, match=r"slots\[1\].gpus_per_slot: `any` joins slots of one"):
        cluster.complete(written(narrow, wide))
    config = written({**narrow, "gpus": "0-3"}, wide)
    config["provider"]["stages"] = {"t-wide": {"command": "true", "route": "/t"}}
    with pytest.raises(ConfigError, match=r"stages\.t-wide: the slots of `t-wide` have no fixed"):
        cluster.complete(config)


def test_minimums_that_cannot_all_hold_are_refused():
    def complete(**least):
        types = {name.replace("_", "-"): {"min_workers": count} for name, count in least.items()}
        return cluster.complete({**written(*sizes()), "available_node_types": types})

    complete(t=2, t_2=1)
    with pytest.raises(ConfigError, match=r"types\.t\.min_workers: only 2 of 3 .* share GPUs"):
        complete(t=3, t_2=1)
    with pytest.raises(ConfigError, match="only 0 of 1"):
        complete(t=1, t_4=1)


def test_entries_of_one_size_may_not_overlap():
    with pytest.raises(ConfigError, match=r"GPU 0 is listed twice.* one slot of each size"):
        cluster.complete(written(*sizes(), {"gpus": "0-1", "gpus_per_slot": 2, "types": "u"}))
