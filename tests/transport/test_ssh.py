"""SSH as people have it, against real OpenSSH servers."""

import os
import subprocess

import pytest

from ray_slots.errors import SlotsError, TransientError
from testbed.sshd import keygen
from testbed.system import program, until

ONE = {"gpus": 0, "types": "t"}


@pytest.fixture
def dot_ssh(bed):
    (bed.home / ".ssh").mkdir(mode=0o700)
    return bed.home / ".ssh"


@pytest.fixture(params=["paramiko", "openssh"])
def client(request):
    return request.param


def reach(bed, host, client="paramiko", **more):
    """The home folder that a command finds on the host."""
    host = {**host, "ssh": {"client": client, **host.get("ssh", {})}}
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


def test_a_new_host_key_is_remembered_and_a_changed_one_refused(bed, client, dot_ssh):
    server = bed.sshd()
    assert reach(bed, server.host(ONE), client) == str(server.home)
    known = ["ssh-keygen", "-f", dot_ssh / "known_hosts", "-F", f"[127.0.0.1]:{server.port}"]
    assert public(server.host_key) in subprocess.check_output(known, text=True)
    assert server.log().count("Accepted publickey") == 1
    server.stop()
    impostor = bed.sshd(port=server.port)
    with pytest.raises(SlotsError, match=r"(?i)has changed.*ssh-keygen -R") as raised:
        reach(bed, impostor.host(ONE), client)
    assert not isinstance(raised.value, TransientError) and "Accepted" not in impostor.log()


def test_a_wrong_key_fails_at_once(bed, client):
    server = bed.sshd()
    with pytest.raises(
        SlotsError, match=r"accepts none.*client: openssh|Permission denied"
    ) as raised:
        reach(bed, server.host(ONE, ssh={"key": str(keygen(bed.folder / "wrong"))}), client)
    assert not isinstance(raised.value, TransientError)
    until(lambda: server.log().count("authenticating user") == 1)


@pytest.mark.parametrize(
    "form",
    [
        "hashed",
        "wildcard",
        "authority",
        "wildcard principal",
        "revoked",
        "revoked authority",
        "wrong principal",
        "expired",
    ],
)
def test_known_hosts_forms(bed, client, dot_ssh, form):
    server, authority = bed.sshd(start=False), keygen(bed.folder / "authority")
    wildcard = "127.0.?.*" if client == "paramiko" else None  # Not every OpenSSH takes one.
    principal = {"wrong principal": "127.1.*", "wildcard principal": wildcard}.get(form)
    sign(
        authority,
        server.host_key,
        principal or "127.0.0.1",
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
    if form in ("hashed", "wildcard", "authority", "wildcard principal"):
        assert reach(bed, server.host(ONE), client) == str(server.home)
    else:
        cause = "revoked" if "revoked" in form else "unknown key"
        with pytest.raises(SlotsError, match=f"{cause}|Host key verification failed"):
            reach(bed, server.host(ONE), client)


def test_an_alias_through_include_match_and_a_chain_of_jumps(bed, client, dot_ssh):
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
  StrictHostKeyChecking accept-new
  UserKnownHostsFile {dot_ssh}/known_hosts
""")
    assert reach(bed, server.host(ONE, address="gpu"), client, _auth={}) == str(server.home)
    assert "Accepted" in first.log() and "Accepted" in second.log()


@pytest.mark.parametrize("where", ["config", "auth"])
def test_a_proxy_command(bed, client, dot_ssh, where):
    server, jump = bed.sshd(), bed.sshd()
    ssh = f"{program('ssh')} -F /dev/null -i {bed.key} -o UserKnownHostsFile={dot_ssh}/jump"
    proxy = f"{ssh} -o StrictHostKeyChecking=accept-new -p {jump.port} -W %h:%p 127.0.0.1"
    auth = {"ssh_private_key": str(bed.key)}
    if where == "config":
        (dot_ssh / "config").write_text(f"ProxyCommand {proxy}\n")
    else:
        auth["ssh_proxy_command"] = proxy
    assert reach(bed, server.host(ONE), client, _auth=auth) == str(server.home)
    assert "Accepted" in jump.log()
    until(lambda: not bed.processes())


@pytest.mark.parametrize("signed", [None, "ed25519", "rsa"])
def test_a_key_or_a_certificate_that_only_the_agent_has(bed, client, dot_ssh, signed):
    authority, socket = keygen(bed.folder / "authority"), bed.folder / "agent"
    server, key = bed.sshd(f"TrustedUserCAKeys {authority}.pub"), bed.key
    if signed:
        sign(authority, key := keygen(bed.folder / "signed", "-t", signed), server.user)
    agent = subprocess.Popen([program("ssh-agent"), "-D", "-a", socket], stdout=subprocess.DEVNULL)
    bed.callback(agent.wait)
    bed.callback(agent.kill)
    until(socket.exists)
    subprocess.run(["ssh-add", "-q", key], env={**os.environ, "SSH_AUTH_SOCK": socket}, check=True)
    (dot_ssh / "config").write_text(f"IdentityAgent {socket}\n")
    assert reach(bed, server.host(ONE), client, _auth={}) == str(server.home)


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_user_certificate(bed, client, kind):
    authority, key = keygen(bed.folder / "authority"), keygen(bed.folder / "signed", "-t", kind)
    server = bed.sshd(f"TrustedUserCAKeys {authority}.pub")
    sign(authority, key, server.user)
    assert reach(bed, server.host(ONE, ssh={"key": str(key)}), client) == str(server.home)


def test_unsupported_modes_are_refused_by_name(bed, dot_ssh):
    server = bed.sshd("AuthenticationMethods publickey,password", "PasswordAuthentication yes")
    with pytest.raises(SlotsError, match=r"wants password authentication.*client: openssh"):
        reach(bed, server.host(ONE))
    (dot_ssh / "config").write_text("KnownHostsCommand /bin/true\n")
    with pytest.raises(SlotsError, match=r"KnownHostsCommand.*client: openssh"):
        reach(bed, server.host(ONE))


def test_openssh_uses_a_shared_connection_that_a_second_factor_has_opened(bed, dot_ssh):
    server = bed.sshd("AuthenticationMethods publickey,publickey")
    second = keygen(bed.folder / "second-factor")
    with open(f"{bed.key}.pub", "a") as allowed:
        allowed.write(public(second) + "\n")
    (dot_ssh / "config").write_text(f"""
ControlMaster auto
ControlPath {dot_ssh}/%C
StrictHostKeyChecking accept-new
UserKnownHostsFile {dot_ssh}/known_hosts
RemoteCommand tmux
RequestTTY force
""")
    with pytest.raises(SlotsError, match="open the shared connection"):
        reach(bed, server.host(ONE), "openssh")
    command = ["ssh", "-F", dot_ssh / "config", "-i", bed.key, "-i", second, "-p", str(server.port)]
    master = subprocess.Popen([*command, "-N", "127.0.0.1"], stdin=subprocess.DEVNULL)
    bed.callback(master.wait)
    bed.callback(master.kill)
    until(lambda: any(path.is_socket() for path in dot_ssh.iterdir()))
    assert reach(bed, server.host(ONE), "openssh") == str(server.home)
    assert server.log().count("Accepted") == 1 and master.poll() is None


def test_openssh_reads_a_pkcs8_key_and_a_known_hosts_command(bed, dot_ssh):
    key = keygen(bed.folder / "pkcs8", "-t", "ecdsa", "-m", "PKCS8")
    server = bed.sshd(f"AuthorizedKeysFile {key}.pub")
    command = f"KnownHostsCommand /bin/echo %H {public(server.host_key)}"
    (dot_ssh / "config").write_text(f"{command}\nStrictHostKeyChecking yes\n")
    assert reach(bed, server.host(ONE, ssh={"key": str(key)}), "openssh") == str(server.home)


@pytest.mark.long
def test_a_long_connect_timeout_is_waited_out(bed, client, dot_ssh):
    server, jump = bed.sshd(), bed.sshd()
    ssh = f"{program('ssh')} -F /dev/null -i {bed.key} -o UserKnownHostsFile={dot_ssh}/jump"
    proxy = f"{ssh} -o StrictHostKeyChecking=accept-new -p {jump.port} -W %h:%p 127.0.0.1"
    (dot_ssh / "config").write_text(f"ConnectTimeout 80\nProxyCommand sh -c 'sleep 12; {proxy}'\n")
    assert reach(bed, server.host(ONE), client) == str(server.home)


def test_openssh_checks_host_keys_even_where_the_configuration_does_not(bed, dot_ssh):
    server = bed.sshd()
    (dot_ssh / "config").write_text("StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n")
    (dot_ssh / "known_hosts").write_text(f"[127.0.0.1]:{server.port} {public(bed.key)}\n")
    with pytest.raises(SlotsError, match="ssh-keygen -R"):
        reach(bed, server.host(ONE), "openssh")


@pytest.mark.parametrize("shell", ["bash", "tcsh", "zsh"])
def test_tight_limits_banners_chatter_and_other_shells(bed, client, shell):
    bed.hosts_have_code = False
    (banner := bed.folder / "banner").write_text("Keep out\n" * 200)
    limits = ["MaxSessions 1", "MaxStartups 2", "MaxAuthTries 1", "AllowTcpForwarding no"]
    login = f'ForceCommand {program(shell)} -c "$SSH_ORIGINAL_COMMAND"'
    server = bed.sshd(*limits, f"Banner {banner}", login)
    for name in (".bashrc", ".tcshrc", ".zshenv"):
        with (server.home / name).open("a") as file:
            file.write("seq 20000\nprintf 'no newline'\n")
    assert reach(bed, server.host(ONE), client) == str(server.home)
