"""In a file of its own, so that other tests run while it waits."""

from testbed.direct import ESCAPE
from testbed.system import alive, until


def test_a_host_that_is_away_for_minutes_keeps_its_nodes_and_catches_up(bed):
    server = bed.sshd()
    relay, far = bed.relayed(server, {"gpus": "0-1", "types": "t"})
    provider = bed.provider(hosts={"far": far})
    kept, doomed = provider.start("t", 2)
    working, escaped = (int(provider.shell(node, ESCAPE)) for node in (kept, doomed))
    (program,) = (pid for pid, line in bed.processes().items() if "ray-slots-host" in line)
    relay.freeze()
    provider.await_state("far/0", "unreachable")
    provider.terminate_node(doomed)
    until(lambda: not alive(program), 200)  # After two minutes, it gives its caller up.
    assert provider.non_terminated_nodes({}) == [kept] and alive(escaped)
    relay.cut()
    provider.await_state("far/1", "cached")
    assert provider.is_running(kept) and alive(working) and not alive(escaped)
