"""SSH as people have it, against real OpenSSH servers."""

import json
import os
import socket
import subprocess
import sys

import pytest
import yaml

from ray_slots.errors import SlotsError, TransientError
from testbed.sshd import keygen
from testbed.system import program, until

ONE = {"gpus": 0, "types": "t"}


@pytest.fixture
def dot_ssh(bed):
    (bed.home / ".ssh").mkdir(mode=0o700)
    return bed.home / ".ssh"


def reach(bed, host, **more):
    """The home folder that a command finds on the host."""
    provider = bed.provider(hosts={"a": host}, tidy=False, **more)
    provider.non_terminated_nodes({"ray-node-type": "head"})
    try:
        return provider.shell(provider.start("t"), "echo $HOME")
    finally:
        provider.end_everything()


def public(key):
    return " ".join(key.with_name(f"{key.name}.pub").read_text().split()[:2])


def sign(authority, key, principal, *options):
    command = ["ssh-keygen", "-q", "-s", authority, "-I", "id", "-n", principal, *options]
    subprocess.run([*command, f"{key}.pub"], check=True)


def test_a_new_host_key_is_remembered_and_a_changed_one_refused(bed, dot_ssh):
    server = bed.sshd()
    assert reach(bed, server.host(ONE)) == str(server.home)
    assert (
        dot_ssh / "known_hosts"
    ).read_text() == f"[127.0.0.1]:{server.port} {public(server.host_key)}\n"
    assert server.log().count("Accepted publickey") == 1
    server.stop()
    impostor = bed.sshd(port=server.port)
    with pytest.raises(SlotsError, match=r"has changed.*ssh-keygen -R") as raised:
        reach(bed, impostor.host(ONE))
    assert not isinstance(raised.value, TransientError) and "Accepted" not in impostor.log()


def test_a_wrong_key_fails_at_once(bed):
    server = bed.sshd()
    with pytest.raises(SlotsError, match="accepts none of the keys"):
        reach(bed, server.host(ONE, ssh={"key": str(keygen(bed.folder / "wrong"))}))
    until(lambda: server.log().count("authenticating user") == 1)


@pytest.mark.parametrize(
    "form",
    [
        "hashed",
        "wildcard",
        "authority",
        "revoked",
        "revoked authority",
        "wrong principal",
        "expired",
    ],
)
def test_known_hosts_forms(bed, dot_ssh, form):
    server, authority = bed.sshd(start=False), keygen(bed.folder / "authority")
    principal = "other" if form == "wrong principal" else "127.0.0.1"
    sign(
        authority,
        server.host_key,
        principal,
        "-h",
        "-V",
        "-2d:-1d" if form == "expired" else "-1d:+1d",
    )
    server.options.append(f"HostCertificate {server.host_key}-cert.pub")
    server.start()
    own, trusted = public(server.host_key), f"@cert-authority * {public(authority)}"
    lines = {
        "hashed": f"[127.0.0.1]:{server.port} {own}",
        "wildcard": f"[127.0.0.?]:*,![127.0.0.9]:* {own}\n@revoked * {public(bed.key)}\njunk",
        "revoked": f"* {own}\n@revoked * {own}",
        "revoked authority": f"{trusted}\n@revoked * {public(authority)}",
    }
    (dot_ssh / "known_hosts").write_text(lines.get(form, trusted) + "\n")
    (dot_ssh / "config").write_text("StrictHostKeyChecking yes\n")
    if form == "hashed":
        subprocess.run(
            ["ssh-keygen", "-H", "-f", dot_ssh / "known_hosts"], check=True, capture_output=True
        )
    if form in ("hashed", "wildcard", "authority"):
        assert reach(bed, server.host(ONE)) == str(server.home)
    else:
        with pytest.raises(SlotsError, match="revoked" if "revoked" in form else "unknown key"):
            reach(bed, server.host(ONE))


def test_an_alias_through_include_match_and_a_chain_of_jumps(bed, dot_ssh):
    first, second, server = bed.sshd(), bed.sshd(), bed.sshd()
    (dot_ssh / "config").write_text(f"Include {dot_ssh}/more\n")
    (dot_ssh / "more").write_text(f"""
Host gpu
  Port {server.port}
Match originalhost gpu
  ProxyJump inner
Host inner
  Port {second.port}
  ProxyJump 127.0.0.1:{first.port}
Host *
  HostName 127.0.0.1
  IdentityFile {bed.key}
""")
    assert reach(bed, server.host(ONE, address="gpu"), _auth={}) == str(server.home)
    assert "Accepted" in first.log() and "Accepted" in second.log()


@pytest.mark.parametrize("where", ["config", "auth"])
def test_a_proxy_command(bed, dot_ssh, where):
    server, jump = bed.sshd(), bed.sshd()
    ssh = f"{program('ssh')} -F /dev/null -i {bed.key} -o UserKnownHostsFile={dot_ssh}/jump"
    proxy = f"{ssh} -o StrictHostKeyChecking=accept-new -p {jump.port} -W %h:%p 127.0.0.1"
    auth = {"ssh_private_key": str(bed.key)}
    if where == "config":
        (dot_ssh / "config").write_text(f"ProxyCommand {proxy}\n")
    else:
        auth["ssh_proxy_command"] = proxy
    assert reach(bed, server.host(ONE), _auth=auth) == str(server.home)
    assert "Accepted" in jump.log()
    until(lambda: not bed.processes())


def test_a_key_that_only_the_agent_has(bed, dot_ssh):
    server, socket = bed.sshd(), bed.folder / "agent"
    agent = subprocess.Popen([program("ssh-agent"), "-D", "-a", socket], stdout=subprocess.DEVNULL)
    bed.callback(agent.wait)
    bed.callback(agent.kill)
    until(socket.exists)
    subprocess.run(
        ["ssh-add", "-q", bed.key], env={**os.environ, "SSH_AUTH_SOCK": socket}, check=True
    )
    (dot_ssh / "config").write_text(f"IdentityAgent {socket}\n")
    assert reach(bed, server.host(ONE), _auth={}) == str(server.home)


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_user_certificate(bed, kind):
    authority, key = keygen(bed.folder / "authority"), keygen(bed.folder / "signed", "-t", kind)
    server = bed.sshd(f"TrustedUserCAKeys {authority}.pub")
    sign(authority, key, server.user)
    assert reach(bed, server.host(ONE, ssh={"key": str(key)})) == str(server.home)


def test_unsupported_modes_are_refused_by_name(bed, dot_ssh):
    server = bed.sshd("AuthenticationMethods publickey,password", "PasswordAuthentication yes")
    with pytest.raises(SlotsError, match="wants password authentication"):
        reach(bed, server.host(ONE))
    (dot_ssh / "config").write_text("KnownHostsCommand /bin/true\n")
    with pytest.raises(SlotsError, match="KnownHostsCommand"):
        reach(bed, server.host(ONE))


@pytest.mark.parametrize("shell", ["bash", "tcsh", "zsh"])
def test_tight_limits_banners_chatter_and_other_shells(bed, shell):
    (banner := bed.folder / "banner").write_text("Keep out\n" * 200)
    limits = ["MaxSessions 1", "MaxStartups 2", "MaxAuthTries 1", "AllowTcpForwarding no"]
    login = f'ForceCommand {program(shell)} -c "$SSH_ORIGINAL_COMMAND"'
    server = bed.sshd(*limits, f"Banner {banner}", login)
    for name in (".bashrc", ".tcshrc", ".zshenv"):
        with (server.home / name).open("a") as file:
            file.write("seq 20000\nprintf 'no newline'\n")
    assert reach(bed, server.host(ONE)) == str(server.home)


def test_doctor_names_each_failure_with_its_fix(bed):
    head, good, bare, away = bed.sshd(), bed.sshd(), bed.sshd(), bed.sshd(start=False)
    (bed.folder / "empty").mkdir()
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", bed.folder / "empty"], check=True
    )
    (bed.folder / "old/ray-2.9.0.dist-info").mkdir(parents=True)
    (bed.folder / "old/ray-2.9.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    for port in (31000, 31020, 31040):
        bed.callback(socket.create_server(("", port)).close)
    hosts = {
        "head": head.host(),
        "old": good.host(ONE, env={"PYTHONPATH": str(bed.folder / "old")}),
        "crowded": good.host(ONE, ports="31000-31059"),
        "good": good.host({**ONE, "memory": "900TiB"}),
        "bare": bare.host(ONE, activate=f"PATH={bed.folder}/empty/bin:/usr/bin:/bin"),
        "away": away.host(ONE),
        "blind": good.host(ONE, check_gpus=True, env=bed.gpus(0).env),
    }
    report = json.loads(bed.cluster(hosts).cli("doctor", "--json", code=1))
    found = {(c["host"], c["check"]): c for c in report["checks"]}
    assert {key for key, check in found.items() if check["level"] != "ok"} == {
        ("good", "memory"),
        ("bare", "software"),
        ("away", "ssh"),
        ("blind", "gpus"),
        ("old", "software"),
        ("crowded", "ports"),
    }
    assert found["old", "software"]["text"].startswith("Ray is 2.9.0 but ")
    assert "empty/bin/python -m pip install 'ray[default]==" in found["bare", "software"]["text"]
    assert found["good", "ssh from head"]["text"] == "connected"
    assert not list(head.folder.rglob("*keys/*"))


def test_init_over_ssh_finds_ray_and_names_the_key_that_the_head_lacks(bed, dot_ssh):
    servers = [bed.sshd(), bed.sshd()]
    (servers[1].home / ".bashrc").write_text("")
    key = dot_ssh / "id_ed25519"
    key.write_bytes(bed.key.read_bytes())
    cluster = bed.cluster({})
    addresses = [f"{server.user}@127.0.0.1:{server.port}" for server in servers]
    text = cluster.run("ray-slots", "init", *addresses, stderr=subprocess.DEVNULL)
    config = yaml.safe_load(text)
    worker = config["provider"]["hosts"]["127.0.0.1-2"]
    assert worker["ssh"] == {"key": "~/.ssh/id_ed25519"} and "will copy" in text
    assert worker["activate"] == f"source {sys.prefix}/bin/activate"
    cluster.path.write_text(text)
    assert json.loads(cluster.cli("doctor", "--json"))["ok"]
