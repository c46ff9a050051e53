"""Nodes in real containers, without Ray in them."""

import concurrent.futures
import json
import os
import signal
import threading
from dataclasses import replace

import pytest

from ray_slots.errors import Refused
from ray_slots.host.container import arguments
from ray_slots.host.container import engine as engines
from ray_slots.model.containers import Container
from ray_slots.model.spec import HostSettings
from ray_slots.system import procs
from ray_slots.system.errors import HostError
from testbed.containers import Docker, Podman, Registry, programs
from testbed.direct import ESCAPE, guard_and_supervisor
from testbed.relay import Relay
from testbed.system import alive, kill, parent, processes, until

pytestmark = pytest.mark.cluster
SLOTS = {"gpus": "0-1", "types": "t"}
both_engines = pytest.mark.parametrize("engine", [Docker, Podman], indirect=True)


@pytest.fixture
def engine(bed, request):
    engine = bed.engine(getattr(request, "param", Docker))
    image = engine.image("localhost/skeleton")
    engine.container = Container(image, "ray", " ".join(programs()), engine.name, pulls=False)
    return engine


def provider_for(bed, engine, gpus=None, **more):
    return bed.provider(SLOTS, gpus=gpus, env={**engine.env, **(gpus.env if gpus else {})}, **more)


def stubborn(provider, node):
    """The PID, as the host sees it, of a detached process in the node that ignores SIGTERM."""
    provider.shell(node, ESCAPE.replace("env -i", f"env -i ESCAPED={node}"))
    found = until(lambda: [p for p, line in processes(ESCAPED=node).items() if line[:5] == "sleep"])
    return found[0]


def end_of(provider, node):
    until(lambda: provider.is_terminated(node))
    provider.await_state(slot := provider.slot_of(node), "cached", "free")
    return [event.cause for event in provider.events(slot) if event.target == "stopping"][-1]


@both_engines
def test_nodes_share_a_container_and_each_ends_whole_and_alone(bed, engine):
    engine(
        "run",
        "-d",
        "--name=ray",
        "--net=host",
        "-v/usr:/usr:ro",
        "localhost/skeleton",
        "sleep",
        999,
    )
    provider, other = provider_for(bed, engine), provider_for(bed, engine, cluster="other")
    first, second = (provider.start_in(f"localhost/{n}", engine.container) for n in (0, 1))
    assert provider.shell(second, "id -u; echo $CUDA_VISIBLE_DEVICES > /dev/stdout") == "1000\n1"
    assert provider.runner(second).run("id -u", run_env="host", with_output=True) == b"0\n"
    assert len(engine.containers()) == 2
    assert "has a node of cluster test" in other.await_state("localhost/0", "busy").reason

    doomed, spared = stubborn(provider, first), stubborn(provider, second)
    provider.shell(first, "echo kept > ~/note")
    provider.terminate_node(first)
    provider.await_state("localhost/0", "cached")
    assert not alive(doomed) and provider.shell(second, "cat ~/note") == "kept"

    other.await_state("localhost/0", "free")
    rival = other.start_in("localhost/0", engine.container)
    assert other.shell(rival, "ls ~") == "" and len(engine.containers()) == 3
    other.end_everything()
    assert len(engine.containers("--all")) == 2 and alive(spared)
    provider.end_everything()
    assert engine.containers() == engine.containers("--all") == ["ray"] and not alive(spared)


FAULTS = {
    "was killed": lambda engine, name: engine("kill", name),
    "was removed|was killed": lambda engine, name: engine("rm", "--force", name),
    "restart of the daemon|daemon was stopped or restarted": lambda engine, _: engine.restart(),
}


def test_a_container_that_ends_ends_its_nodes_with_the_cause_and_comes_back(bed, engine):
    provider, notes = provider_for(bed, engine), []
    for causes, fault in FAULTS.items():
        nodes = [provider.start_in(f"localhost/{n}", engine.container) for n in (0, 1)]
        notes.append(provider.shell(nodes[0], "echo -n x >> ~/note; cat ~/note"))
        escaped, (name,) = stubborn(provider, nodes[1]), engine.containers()
        fault(engine, name)
        for node in nodes:
            cause = end_of(provider, node)
            assert name in cause and any(each in cause for each in causes.split("|")), cause
            assert not alive(escaped)
    assert notes == ["x", "xx", "x"]  # Only a removal loses what was in it.


@pytest.mark.parametrize("victims", ["runner", "supervisor", "guard and supervisor"])
def test_whichever_of_ours_is_killed_the_gpu_is_held_until_the_node_has_gone(bed, engine, victims):
    provider = provider_for(bed, engine, terminate_grace_s=2)
    other = provider_for(bed, engine, cluster="other")
    node, sibling = (provider.start_in(f"localhost/{n}", engine.container) for n in (0, 1))
    escaped, spared = stubborn(provider, node), stubborn(provider, sibling)
    other.await_state("localhost/0", "busy")
    guard, supervisor = guard_and_supervisor(node)
    pids = {"runner": parent(escaped), "guard": guard, "supervisor": supervisor}
    chosen = [pids[name] for name in victims.split(" and ")]
    kill(chosen, signal.SIGSTOP)
    kill(chosen)
    until(
        lambda: "free" in (other.status("localhost/0").state, provider.status("localhost/0").state)
    )
    assert not alive(escaped) and alive(spared)
    assert victims.split()[0] in end_of(provider, node)


def test_a_gpu_has_the_index_that_it_has_in_the_container(bed, engine):
    gpus, given = bed.gpus(2), bed.gpus(1)
    given.set(0, uuid=gpus.uuids[1])
    provider = provider_for(bed, engine, gpus)
    options = f"{engine.container.options} -v {given.folder}:{gpus.folder}"
    given.folder.chmod(0o777)
    container = replace(engine.container, options=options)
    node = provider.start_in("localhost/1", container)
    assert provider.shell(node, "echo $CUDA_VISIBLE_DEVICES") == "0"
    with pytest.raises(Refused, match="cannot see GPU 0; let `run_options`"):
        provider.start_in("localhost/0", container)

    # NVML gives the PIDs that the host has for a container's processes.
    watcher = bed.provider({"gpus": 2, "types": "t"}, cluster="other", gpus=(more := bed.gpus(3)))
    more.show(2, compute={(pid := stubborn(provider, node)): 500})
    reason = watcher.await_state("localhost/2", "busy").reason
    assert "sleep" in reason and str(pid) in reason


def deniable(bed, engine):
    """GPUs, a container that has them, and a file whose mode can take them away as systemd does."""
    gpus, device = bed.gpus(2), bed.folder / "nvidiactl"
    gpus.folder.chmod(0o777)
    device.touch(0o644)
    options = (
        f"{engine.container.options} -v {gpus.folder}:{gpus.folder} -v {device}:/dev/nvidiactl"
    )

    def deny():
        """A mount keeps the old file, so only a new container has the new one."""
        (fresh := bed.folder / "fresh").touch(0o644)
        with device.open() as old:
            fresh.replace(device)
            os.fchmod(old.fileno(), 0)

    return provider_for(bed, engine, gpus), replace(engine.container, options=options), deny


def test_a_container_that_has_lost_its_gpus_is_replaced_for_its_next_node(bed, engine):
    provider, container, deny = deniable(bed, engine)
    provider.terminate_node(provider.start_in("localhost/0", container))
    provider.await_state("localhost/0", "cached")
    (old,) = engine.containers()
    deny()
    node = provider.start_in("localhost/0", container)
    assert provider.shell(node, "echo $CUDA_VISIBLE_DEVICES") == "0"
    assert len(now := engine.containers("--all")) == 1 and now != [old]


def test_a_node_without_work_leaves_a_container_that_has_lost_its_gpus(bed, engine):
    provider, container, deny = deniable(bed, engine)
    node = provider.start_in("localhost/0", container)
    deny()
    assert "its container has lost its GPUs" in end_of(provider, node)
    assert provider.shell(provider.start_in("localhost/1", container), "echo up") == "up"


@pytest.mark.parametrize("engine", [Podman], indirect=True)
def test_podman_gets_the_gpus_that_cdi_lists_and_no_limit_on_threads(bed, engine, monkeypatch):
    provider_for(bed, engine).start_in("localhost/0", engine.container)
    assert int(engine("inspect", "--format={{.HostConfig.PidsLimit}}", *engine.containers())) <= 0
    monkeypatch.setattr(engines, "_CDI_FOLDERS", [str(bed.folder)])
    podman = engines.Engine("podman", settings := HostSettings("test", "localhost"))
    assert "nvidia" not in arguments.for_run(podman, engine.container, settings, ())
    (bed.folder / "nvidia.json").write_text(json.dumps({"kind": "nvidia.com/gpu"}))
    assert "--device=nvidia.com/gpu=all" in arguments.for_run(
        podman, engine.container, settings, ()
    )


def test_docker_without_the_runtime_is_asked_for_gpus_if_the_toolkits_hook_is_there(bed, engine):
    docker = engines.Engine("docker", HostSettings("test", "localhost", env=engine.env))
    assert docker.gpu_offers() == (False, False, False)
    (bed.home / "bin/nvidia-container-runtime-hook").touch(0o755)
    assert docker.gpu_offers() == (False, False, True)


def test_a_call_that_is_cut_short_has_not_failed_though_its_shell_outlives_it(monkeypatch):
    def end_only_the_program(find, grace_s):
        for process in find():
            if procs.command_line(process).startswith("sleep"):
                procs.send(process, signal.SIGKILL)

    monkeypatch.setattr(procs, "end", end_only_the_program)
    slow = engines.Engine("sleep", HostSettings("test", "localhost"))
    assert slow.attempt("60", timeout_s=0).code is None


def test_a_slow_pull_is_shown_holds_up_no_other_node_and_has_a_deadline(bed, engine, monkeypatch):
    registry = bed.engine(Registry)
    registry.take(engine, engine.image("large"))
    bed.callback((relay := Relay(registry.port)).close)
    slow = replace(engine.container, image=f"127.0.0.1:{relay.port}/large", pulls=True)
    provider = provider_for(bed, engine)
    relay.freeze()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pulling = pool.submit(provider.start_in, "localhost/0", slow)
        node = until(lambda: provider.status("localhost/0").node)
        until(lambda: provider.cache.node(node.id).node.waiting_for == f"the pull of {slow.image}")
        shown = bed.cluster({"localhost": {"slots": [SLOTS]}}).slots()["localhost/0"]
        assert shown["reason"] == f"waiting for the pull of {slow.image}"
        assert provider.shell(provider.start_in("localhost/1", engine.container), "cat /etc/image")

        monkeypatch.setattr(engines, "PULL_S", 0.5)
        with pytest.raises(HostError, match=r"not pulled within 0\.5 s; pull it on the host"):
            direct = engines.Engine("docker", HostSettings("test", "localhost", env=engine.env))
            direct.pull(slow.image, threading.Event().is_set)
        relay.mend()
        assert provider.shell(pulling.result(), "cat /etc/image") == "large"

    # Until the next `ray up`, the registry is not needed again.
    relay.cut(and_refuse=True)
    provider.terminate_node(node.id)
    provider.await_state("localhost/0", "cached")
    provider.terminate_node(provider.start_in("localhost/0", slow))
    provider.await_state("localhost/0", "cached")
    with pytest.raises(Refused, match=r"cannot be pulled .* set `pull_before_run: false`"):
        provider.start_in("localhost/0", slow, edition="second")
