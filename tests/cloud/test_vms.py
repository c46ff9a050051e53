"""Google's real client, against the stand-in API."""

import sys

import pytest

from ray_slots.cloud import compute
from ray_slots.cloud.vm import _gpu_model
from ray_slots.errors import SlotsError
from ray_slots.fleet import power
from ray_slots.model.spec import Cloud, Vm
from ray_slots.ray_compat import installed
from testbed.direct import TYPE
from testbed.sshd import keygen
from testbed.system import until

pytestmark = pytest.mark.long  # The stand-in has Google's addresses, in a network namespace.


@pytest.fixture
def cloud(bed):
    compute = bed.compute()
    yield compute
    assert compute.violations == []


def fleet(bed, cloud, *names, hosts=None, cluster="test", **gce):
    hosts = hosts or {name: cloud.host(name, bed.sshd(start=False)) for name in names}
    return bed.provider(hosts=hosts, cluster=cluster, **cloud.provider(**gce))


def test_hosts_that_are_on_come_first_and_vms_are_packed(bed, cloud):
    hosts = {name: cloud.host(name, bed.sshd(start=False)) for name in ("one", "two")}
    hosts["own"] = bed.sshd().host({"gpus": 0, "types": "t"})
    provider = fleet(bed, cloud, hosts=hosts)
    assert provider.status("one/0").state == "off"
    assert sum(status.available for _, status in provider.cache.slots_in_use()) == 5
    assert provider.slot_of(provider.start("t")) == "own/0" and not cloud.requests("start")
    nodes = list(provider.create_node({}, {TYPE: "t"}, 2))
    assert not any(map(provider.is_running, nodes))
    until(lambda: all(map(provider.is_running, nodes)))
    assert [provider.slot_of(node) for node in nodes] == ["one/0", "one/1"]
    assert len(cloud.requests("start")) == 1
    provider.cleanup_cluster_resources()
    assert [(vm.starts, vm.status) for vm in cloud.vms.values()] == [
        (1, "TERMINATED"),
        (0, "TERMINATED"),
    ]


def test_a_vm_stopped_from_outside_loses_its_nodes_and_returns_at_a_new_address(bed, cloud):
    provider = fleet(bed, cloud, "one")
    node = provider.start("t")
    cloud.vms["one"].stop()
    until(lambda: provider.is_terminated(node))
    assert provider.external_ip(provider.start("t")) == f"10.77.{cloud.vms['one'].machine.number}.2"
    assert (bed.home / ".ssh/known_hosts").read_text().split()[::3] == ["gce/project-1/zone-1/one"]


def test_retries_repeat_one_request(bed, cloud):
    cloud.faults.update(start=[503, "hang up", 429], get=[500], operation=[502])
    fleet(bed, cloud, "one").start("t")
    assert len(cloud.requests("start")) == 4 and cloud.vms["one"].starts == 1
    assert len({query["requestId"] for query in cloud.requests("start")}) == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ZONE_RESOURCE_POOL_EXHAUSTED", "ZONE_RESOURCE_POOL_EXHAUSTED"),
        ("QUOTA_EXCEEDED", "QUOTA_EXCEEDED"),
        (403, "grant the permission compute.instances.start"),
    ],
)
def test_a_failed_start_ends_the_node_and_rests_the_host(bed, cloud, fault, reason):
    cloud.faults["start"] = [fault]
    provider = fleet(bed, cloud, "one", "two")
    (node,) = provider.create_node({}, {TYPE: "t"}, 1)
    until(lambda: provider.is_terminated(node))
    assert reason in provider.status("one/1").reason
    assert cloud.vms["one"].labels == {"team": "video"}
    assert provider.slot_of(provider.start("t")) == "two/0"


def test_a_vm_that_is_still_stopping_is_awaited(bed, cloud):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    cloud.vms["one"].status = "STOPPING"
    provider = fleet(bed, cloud, hosts=hosts)
    (node,) = provider.create_node({}, {TYPE: "t"}, 1)
    until(lambda: len(cloud.requests("get")) > 2)
    cloud.vms["one"].status = "TERMINATED"
    until(lambda: provider.is_running(node))


def test_a_vm_that_was_already_running_is_left_on(bed, cloud, capsys):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    cloud.vms["one"].start()
    provider = fleet(bed, cloud, hosts=hosts)
    provider.start("t")
    provider.cleanup_cluster_resources()
    assert cloud.vms["one"].status == "RUNNING" and "already running" in capsys.readouterr().out


def test_the_last_cluster_out_stops_the_vm_whoever_started_it(bed, cloud, capsys):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    first = fleet(bed, cloud, hosts=hosts)
    first.start("t")
    second = fleet(bed, cloud, hosts=hosts, cluster="second")
    second.start("t")
    first.cleanup_cluster_resources()
    assert cloud.vms["one"].status == "RUNNING" and "another cluster" in capsys.readouterr().out
    second.cleanup_cluster_resources()
    assert cloud.vms["one"].status == "TERMINATED"


def test_someone_elses_gpu_work_keeps_the_vm_on(bed, cloud, capsys):
    gpus = bed.gpus(3)
    gpus.show(2, compute={1: 0})
    host = {**cloud.host("one", bed.sshd(start=False)), "check_gpus": True, "env": gpus.env}
    provider = fleet(bed, cloud, hosts={"one": host})
    provider.start("t")
    provider.cleanup_cluster_resources()
    assert cloud.vms["one"].status == "RUNNING" and "GPU 2 is used by" in capsys.readouterr().out


@pytest.mark.parametrize("discard", [False, True])
def test_local_ssd_is_discarded_only_on_request_and_a_404_is_a_warning(bed, cloud, caplog, discard):
    provider = fleet(bed, cloud, "one", discard_local_ssd=discard)
    provider.start("t")
    cloud.vms["one"].local_ssd, cloud.faults["stop"] = True, [404]
    provider.cleanup_cluster_resources()
    assert cloud.requests("stop")[0]["discardLocalSsd"] == str(discard).lower()
    assert "nothing to stop" in caplog.text


def test_a_vm_that_cannot_keep_its_local_ssd_says_how_to_stop_it(bed, cloud):
    provider = fleet(bed, cloud, "one")
    provider.start("t")
    cloud.vms["one"].local_ssd, cloud.faults["stop"] = True, [400]
    with pytest.raises(SystemExit, match="discard_local_ssd: true"):
        provider.cleanup_cluster_resources()
    provider.cleanup_cluster_resources()
    assert cloud.vms["one"].status == "TERMINATED"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("tesla-t4", "T4"),
        ("l4", "L4"),
        ("h100-mega-80gb", "H100"),
        ("rtx-pro-6000", "RTX-PRO-6000"),
    ],
)
def test_a_stopped_vms_gpus_have_rays_name(kind, name):
    accelerator = {"acceleratorType": f"zones/zone-1/acceleratorTypes/nvidia-{kind}"}
    model = _gpu_model({"guestAccelerators": [accelerator]})
    assert installed.accelerator_type([model]) == name


@pytest.mark.parametrize(("notice_s", "deadline_s"), [(0, 14), (120, 119)])
def test_a_preemption_notice_drains_every_slot(bed, cloud, notice_s, deadline_s):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    cloud.vms["one"].more["scheduling"] = {"preemptionNoticeDuration": {"seconds": str(notice_s)}}
    provider = fleet(bed, cloud, hosts=hosts)
    provider.start("t")
    cloud.preempted = True
    reason = provider.await_state("one/0", "draining").reason
    assert "Spot VM" in reason and f" {deadline_s} s" in reason
    assert provider.await_state("one/1", "cordoned").available is False


def test_a_maintenance_notice_drains_every_slot_until_it_is_called_off(bed, cloud):
    provider = fleet(bed, cloud, hosts={"one": cloud.host("one", bed.sshd(start=False))})
    provider.start("t")
    cloud.maintenance = "TERMINATE_ON_HOST_MAINTENANCE"
    assert "maintenance, and work has 3300 s" in provider.await_state("one/0", "draining").reason
    provider.await_state("one/1", "cordoned")
    cloud.maintenance = "NONE"
    provider.await_state("one/1", "free")


def test_a_missing_client_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "googleapiclient", None)
    with pytest.raises(SlotsError, match="pip install google-api-python-client"):
        compute.Compute(Vm("p", "z", "i"), Cloud(credentials_type="credentials_token")).get()


def test_use_internal_ips_reaches_a_vm_that_has_no_external_address(bed, cloud):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    cloud.vms["one"].has_external_address = False
    outside = fleet(bed, cloud, hosts=hosts)
    outside.create_node({}, {TYPE: "t"}, 1)
    until(lambda: "set `use_internal_ips: true`" in outside.status("one/0").reason)
    assert not cloud.requests("start")
    inside = bed.provider(hosts=hosts, use_internal_ips=True, **cloud.provider())
    assert inside.shell(inside.start("t"), "echo $RAY_SLOTS_SLOT") == "one/0"


def test_a_vm_that_keeps_refusing_our_key_is_stopped_again(bed, cloud, monkeypatch):
    monkeypatch.setattr(power, "_REFUSED_S", 2)
    host = cloud.host("one", bed.sshd(start=False))
    host["ssh"]["key"] = str(keygen(bed.folder / "wrong-key"))
    provider = fleet(bed, cloud, hosts={"one": host})
    (node,) = provider.create_node({}, {TYPE: "t"}, 1)
    until(lambda: provider.is_terminated(node))
    assert (cloud.vms["one"].starts, cloud.vms["one"].status) == (1, "TERMINATED")


def test_a_service_account_is_exchanged_for_a_token(bed, cloud):
    hosts = {"one": cloud.host("one", bed.sshd(start=False))}
    block = {**cloud.provider(), "gcp_credentials": cloud.service_account()}
    provider = bed.provider(hosts=hosts, **block)
    assert provider.status("one/0").state == "off"
    assert cloud.token_scopes == ["https://www.googleapis.com/auth/compute"]
