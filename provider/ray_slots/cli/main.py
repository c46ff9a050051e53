"""Commands and flags. Each command imports its work only when it runs, so `--help` is instant."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from ray_slots.cli import which_file

_file = click.argument(
    "path", metavar="[FILE]", required=False, callback=lambda _, __, path: which_file.existing(path)
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_reason = click.option("--reason", default="", metavar="TEXT", help="Why; `status` shows it.")


def _file_and(
    *names: str, required: int = 0
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """An optional FILE, and then these arguments, of which the first few are `required`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_file(words: tuple[str, ...], **options: Any) -> None:
            path, rest = which_file.split(words, most=len(names))
            if len(rest) < required:
                raise click.UsageError(f"Missing argument {names[len(rest)]}.")
            if extra := rest[len(names) :]:
                raise click.UsageError(f"Got unexpected extra argument ({' '.join(extra)})")
            missing = (None for _ in names[len(rest) :])
            command(which_file.existing(path), *rest, *missing, **options)

        shown = (name if place < required else f"[{name}]" for place, name in enumerate(names))
        return click.argument("words", nargs=-1, metavar=" ".join(["[FILE]", *shown]))(with_file)

    return decorate


def _example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  ray-slots {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_example("run -- python train.py", "init gpu-a gpu-b > cluster.yaml", "status --watch"),
)
@click.version_option(package_name="ray-slots", prog_name="ray-slots")
def main() -> None:
    """Share out a fixed set of GPUs to Ray, one slot at a time.

    Start and stop a cluster with `ray up FILE` and `ray down FILE`. Without a FILE, a command means
    $RAY_SLOTS_FILE, or else your own cluster on this machine, which `run` starts.

    Exit codes: 0 for success, 1 if a host or an operation failed, 2 for a mistake in the file or
    the arguments.
    """


class _RunCommand(click.Command):
    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """What follows the first `--` is the job's own, whatever it looks like."""
        cut = words.index("--") if "--" in words else len(words)
        context.meta["command"] = words[cut + 1 :]
        return super().parse_args(context, words[:cut])

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return ["[FILE]", "[OPTIONS]", "--", "COMMAND..."]


@main.command(
    cls=_RunCommand,
    context_settings={"ignore_unknown_options": True},
    epilog=_example("run --gpus 2 --time 12h -- torchrun --nproc-per-node 2 train.py"),
)
@click.argument("before", nargs=-1)
@click.option("--gpus", type=click.IntRange(0, 1024), default=1, show_default=True, metavar="N")
@click.option("--type", "node_type", default="", metavar="T", help="Take a slot of this type.")
@click.option("--name", default="", help="For `queue`, `status` and `cancel`.")
@click.option("--time", "limit", metavar="DURATION", help="End it after 90s, 45m, 2h30m or 3d.")
@click.option("--detach", is_flag=True, help="Print its id, and return.")
def run(
    before: tuple[str, ...], gpus: int, node_type: str, name: str, limit: str | None, detach: bool
) -> None:
    """Run a command on free GPUs, in this folder and environment, when its turn has come.

    The exit code is the command's: 124 if its time ran out, and 130 if it was cancelled. Ctrl-C
    cancels it, and a lost terminal does not.
    """
    from ray_slots.cli import run

    words = click.get_current_context().meta["command"]
    if unknown := [word for word in before if word.startswith("-") and words]:
        raise click.NoSuchOption(unknown[0])
    if not words or len(before) > 1:
        raise click.UsageError(
            "put `--` before the command, as in: ray-slots run -- python train.py"
        )
    resources = {"GPU": gpus, node_type: 1} if node_type else {"GPU": gpus}
    wanted = {name: float(amount) for name, amount in resources.items() if amount}
    run.run(before[0] if before else which_file.default(), words, wanted, name, limit, detach)


@main.command(epilog=_example("queue", "queue cluster.yaml --all"))
@click.argument("path", metavar="[FILE]", required=False)
@click.option("--all", "with_ended", is_flag=True, help="Also list the jobs that have ended.")
@_json
def queue(path: str | None, with_ended: bool, as_json: bool) -> None:
    """List the jobs that run and wait, however they were submitted."""
    from ray_slots.cli import jobs

    jobs.queue(path or which_file.default(), with_ended, as_json)


@main.command(epilog=_example("cancel 17 18", "cancel cluster.yaml sweep"))
@click.argument("words", nargs=-1, metavar="[FILE] JOB...")
def cancel(words: tuple[str, ...]) -> None:
    """End jobs, by id or by name. One that runs gets SIGTERM, and then the grace period."""
    from ray_slots.cli import jobs

    path, wanted = which_file.split(words)
    if not wanted:
        raise click.UsageError("name a job; `ray-slots queue` lists them")
    jobs.cancel(which_file.existing(path), wanted)


@main.command(epilog=_example("init gpu-a ml@gpu-b:2222 --types encoder=2,wide=3x2 > cluster.yaml"))
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
@click.option(
    "--types",
    default="",
    metavar="TYPE=SLOTS[xGPUS],...",
    help="How to split the GPUs. By default each is a slot of the type `worker`.",
)
@click.option(
    "--diffusers",
    metavar="MODEL",
    help="Serve this Hub name or folder as an encoder, a transformer and a decoder.",
)
def init(hosts: tuple[str, ...], types: str, diffusers: str | None) -> None:
    """Find the GPUs of these hosts, or of this machine, and print a cluster file."""
    from ray_slots.cli import create

    if types and diffusers is not None:
        raise click.UsageError("--diffusers lets every GPU run every step; leave out --types")
    create.init(hosts, types, diffusers)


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
@_file_and("SLOT")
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
        "logs --job 17 -f",
    )
)
@_file_and("SLOT|HOST|STAGE")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until Ctrl-C.")
@click.option("--job", metavar="ID", help="Show this job's output, also after `ray down`.")
def logs(path: str, target: str | None, follow: bool, job: str | None) -> None:
    """Show what a slot's commands or a stage's services have printed, or a host's own errors."""
    from ray_slots.cli import history

    if target and not job:
        history.logs(path, target, follow)
    elif job and not target:
        history.job_output(path, job, follow)
    else:
        raise click.UsageError("name a slot, a host or a stage, or else give --job")


@main.command(epilog=_example("cordon cluster.yaml gpu-b --reason 'driver upgrade'"))
@_file_and("TARGET", required=1)
@_reason
def cordon(path: str, target: str, reason: str) -> None:
    """Start no more nodes on a slot or a host. Running ones stay."""
    from ray_slots.cli import operate

    operate.cordon(path, target, reason)


@main.command(epilog=_example("uncordon cluster.yaml gpu-b/3"))
@_file_and("TARGET", required=1)
@_reason
def uncordon(path: str, target: str, reason: str) -> None:
    """Return a slot or a host to service, from a cordon or a quarantine."""
    from ray_slots.cli import operate

    operate.uncordon(path, target, reason)


@main.command(epilog=_example("drain cluster.yaml gpu-b/3 --deadline 600 --reason 'fan noise'"))
@_file_and("TARGET", required=1)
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
@_file_and("TYPE", required=1)
@_json
def create_instance(path: str, node_type: str, as_json: bool) -> None:
    """Start a stage's service on an idle slot, and print its address."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "create", node_type)


@instance.command("reclaim", epilog=_example("instance reclaim cluster.yaml transformer"))
@_file_and("TYPE", "ADDRESS", required=1)
@_json
def reclaim_instance(path: str, node_type: str, address: str | None, as_json: bool) -> None:
    """Stop an instance, by default the newest, and give its slot back."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "reclaim", node_type, address)


@instance.command("restart", epilog=_example("instance restart cluster.yaml transformer"))
@_file_and("TYPE", required=1)
@_json
def restart_instances(path: str, node_type: str, as_json: bool) -> None:
    """Replace a stage's instances, a few at a time, and wait until that is done."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "restart", node_type)


@instance.command("list", epilog=_example("instance list cluster.yaml --json"))
@_file_and("TYPE")
@_json
def list_instances(path: str, node_type: str | None, as_json: bool) -> None:
    """List the instances that are ready."""
    from ray_slots.cli import operate

    operate.instance(path, as_json, "list", node_type)
