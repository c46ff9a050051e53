"""Commands and flags. Each command imports its work only when it runs, so `--help` is instant."""

from __future__ import annotations

import click

_file = click.argument("path", metavar="FILE")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_target = click.argument("target")
_reason = click.option("--reason", default="", metavar="TEXT", help="Why; `status` shows it.")


def _example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  ray-slots {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_example("init gpu-a gpu-b > cluster.yaml", "status cluster.yaml --watch"),
)
@click.version_option(package_name="ray-slots", prog_name="ray-slots")
def main() -> None:
    """Share out a fixed set of GPUs to Ray, one slot at a time.

    Start and stop a cluster with `ray up FILE` and `ray down FILE`. Exit codes: 0 for success,
    1 if a host or an operation failed, 2 for a mistake in the file or the arguments.
    """


@main.command(epilog=_example("init gpu-a ml@gpu-b:2222 --types encoder=2,wide=3x2 > cluster.yaml"))
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
@click.option(
    "--types",
    default="",
    metavar="TYPE=SLOTS[xGPUS],...",
    help="How to split the GPUs. By default each is a slot of the type `worker`.",
)
def init(hosts: tuple[str, ...], types: str) -> None:
    """Find the GPUs of these hosts, or of this machine, and print a cluster file."""
    from ray_slots.cli import create

    create.init(hosts, types)


@main.command("import-local", epilog=_example("import-local old.yaml > cluster.yaml"))
@click.argument("path", metavar="OLD.yaml")
@click.option("--no-gpus", is_flag=True, help="Give each host one slot without a GPU.")
def import_local(path: str, no_gpus: bool) -> None:
    """Print a cluster file made from one for Ray's `local` provider. No host is contacted."""
    from ray_slots.cli import create

    create.import_local(path, with_gpus=not no_gpus)


@main.command("import-lightx2v", epilog=_example("import-lightx2v controller.json > cluster.yaml"))
@click.argument("path", metavar="CONTROLLER.json")
def import_lightx2v(path: str) -> None:
    """Print a cluster file made from a LightX2V controller's `disagg_config`."""
    from ray_slots.cli import create

    create.import_lightx2v(path)


@main.command(epilog=_example("check cluster.yaml"))
@_file
@_json
def check(path: str, as_json: bool) -> None:
    """Validate a cluster file, contacting nothing, and print its slots and node types."""
    from ray_slots.cli import inspect

    inspect.check(path, as_json)


@main.command(epilog=_example("doctor cluster.yaml"))
@_file
@_json
def doctor(path: str, as_json: bool) -> None:
    """Check every host, and give the fix for each failure."""
    from ray_slots.cli import inspect

    inspect.doctor(path, as_json)


@main.command(epilog=_example("status cluster.yaml --watch"))
@_file
@_json
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--all", "every", is_flag=True, help="List the slots of every size.")
def status(path: str, as_json: bool, watch: bool, every: bool) -> None:
    """Show each slot's state, who holds its GPUs, and what waits and why."""
    from ray_slots.cli import status

    status.show(path, as_json, watch, every)


@main.command(epilog=_example("usage cluster.yaml --since 12h"))
@_file
@click.option("--since", default="7d", show_default=True, help="How far back: 12h, 7d or 2w.")
@_json
def usage(path: str, since: str, as_json: bool) -> None:
    """Show every user's GPU-hours on these GPUs: held, idle, and waited for."""
    from ray_slots.cli import usage

    usage.show(path, since, as_json)


@main.command(
    epilog=_example("events cluster.yaml gpu-b/3", "events cluster.yaml --timeline t.svg")
)
@_file
@click.argument("slot", required=False)
@_json
@click.option("--timeline", metavar="OUT.svg", help="Draw the slots against time instead.")
def events(path: str, slot: str | None, as_json: bool, timeline: str | None) -> None:
    """Show the history of all slots, of a host's, or of one."""
    from ray_slots.cli import history

    history.events(path, slot, as_json, timeline)


@main.command(
    epilog=_example(
        "logs cluster.yaml gpu-b/3 -f",
        "logs cluster.yaml gpu-b",
        "logs cluster.yaml head",
        "logs cluster.yaml --job raysubmit_8Zq3",
    )
)
@_file
@click.argument("target", metavar="[SLOT|HOST|STAGE]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until Ctrl-C.")
@click.option("--job", metavar="ID", help="Show this Ray job's output, even if its node has gone.")
def logs(path: str, target: str | None, follow: bool, job: str | None) -> None:
    """Show what a slot's commands or a stage's services have printed, or a host's own errors."""
    from ray_slots.cli import history

    if target and not job:
        history.logs(path, target, follow)
    elif job and not (target or follow):
        history.job_output(path, job)
    else:
        raise click.UsageError("name a slot, a host or a stage, or give --job by itself")


@main.command(epilog=_example("cordon cluster.yaml gpu-b --reason 'driver upgrade'"))
@_file
@_target
@_reason
def cordon(path: str, target: str, reason: str) -> None:
    """Start no more nodes on a slot or a host. Running ones stay."""
    from ray_slots.cli import operate

    operate.cordon(path, target, reason)


@main.command(epilog=_example("uncordon cluster.yaml gpu-b/3"))
@_file
@_target
@_reason
def uncordon(path: str, target: str, reason: str) -> None:
    """Return a slot or a host to service, from a cordon or a quarantine."""
    from ray_slots.cli import operate

    operate.uncordon(path, target, reason)


@main.command(epilog=_example("drain cluster.yaml gpu-b/3 --deadline 600 --reason 'fan noise'"))
@_file
@_target
@_reason
@click.option(
    "--deadline",
    type=click.FloatRange(0, 30 * 86400),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="How long running work may go on.",
)
@click.option("--wait", is_flag=True, help="Return only when the slots are empty.")
def drain(path: str, target: str, reason: str, deadline: float, wait: bool) -> None:
    """Cordon a slot or a host, and end each node once it is empty or at the deadline."""
    from ray_slots.cli import operate

    operate.drain(path, target, reason, deadline, wait)


@main.group(epilog=_example("instance create cluster.yaml transformer"))
def instance() -> None:
    """Create, reclaim, restart and list stage instances."""


@instance.command("create", epilog=_example("instance create cluster.yaml transformer"))
@_file
@click.argument("node_type", metavar="TYPE")
@_json
def create_instance(path: str, node_type: str, as_json: bool) -> None:
    """Start a stage's service on an idle slot, and print its address."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "create", node_type)


@instance.command("reclaim", epilog=_example("instance reclaim cluster.yaml transformer"))
@_file
@click.argument("node_type", metavar="TYPE")
@click.argument("address", required=False)
@_json
def reclaim_instance(path: str, node_type: str, address: str | None, as_json: bool) -> None:
    """Stop an instance, by default the newest, and give its slot back."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "reclaim", node_type, address)


@instance.command("restart", epilog=_example("instance restart cluster.yaml transformer"))
@_file
@click.argument("node_type", metavar="TYPE")
@_json
def restart_instances(path: str, node_type: str, as_json: bool) -> None:
    """Replace a stage's instances, a few at a time, and wait until that is done."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "restart", node_type)


@instance.command("list", epilog=_example("instance list cluster.yaml --json"))
@_file
@click.argument("node_type", metavar="[TYPE]", required=False)
@_json
def list_instances(path: str, node_type: str | None, as_json: bool) -> None:
    """List the instances that are ready."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "list", node_type)
