"""One host as its callers see it: a link that is rebuilt, in the background, whenever it breaks."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ray_slots.cloud.vm import VirtualMachine
from ray_slots.errors import Refused, SlotsError, TransientError
from ray_slots.fleet.cache import FleetCache
from ray_slots.model.hardware import Facts
from ray_slots.model.hops import Hops
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Slot, Snapshot
from ray_slots.model.spec import HostSpec
from ray_slots.protocol import calls
from ray_slots.protocol.messages import Request
from ray_slots.retry import _retry, pause_s
from ray_slots.system.errors import describe
from ray_slots.system.runtime import REAL, Runtime
from ray_slots.transport.dial import Dial, dial
from ray_slots.transport.hops import resolve
from ray_slots.transport.link import CALL_S, Link

logger = logging.getLogger(__name__)
CONTACT_S = 90.0
_PERMANENT_PAUSE_S = 30.0  # A wrong key tried every second would get us locked out.


R = TypeVar("R")


@dataclass(frozen=True)
class Access:
    """How a fleet gets at its hosts. A simulator replaces the last two."""

    from_head: bool = False
    read_only: bool = False  # Hosts then signal nothing and change no record.
    runtime: Runtime = REAL
    dial: Dial = field(default_factory=lambda: dial)


class Connection:
    def __init__(
        self,
        host: HostSpec,
        hops: Hops | None,
        vm: VirtualMachine | None,
        cache: FleetCache,
        slots_for: Callable[[str, Facts], list[Slot]],
        access: Access,
    ) -> None:
        self.host = host
        self.hops = hops
        self.vm = vm
        self.runtime = access.runtime
        self.facts: Facts | None = None
        self.key_file = ""
        self.connect_s = 0.0  # What the SSH configuration allows for connecting, once it is read.
        self.attempts = 0
        self.error: SlotsError | None = None
        self.is_closed = False
        self.sync_lock = self.runtime.lock()
        self._cache = cache
        self._slots_for = slots_for
        self._access = access
        self._is_outdated = False
        self._link: Link | None = None
        self._nudge = self.runtime.event()
        self._flushing = self.runtime.lock()

    @property
    def is_off(self) -> bool:
        return self.vm is not None and self.vm.is_off

    @property
    def up(self) -> bool:
        link = self._link
        return link is not None and not link.broken.is_set()

    def start(self) -> None:
        self.runtime.spawn(f"the link to host {self.host.name}", self._keep_up)

    def nudge(self) -> None:
        self._nudge.set()

    def _keep_up(self) -> None:
        failures = 0
        while not self.is_closed:
            self._nudge.clear()
            self._is_outdated = False
            try:
                link = self._connect()
            except Exception as error:
                failures += 1
                self._note(_as_ours(error))
                healable = isinstance(self.error, TransientError) and not self.is_off
                pause = pause_s(failures, self.runtime) if healable else _PERMANENT_PAUSE_S
                self._nudge.wait(pause)
                continue
            if failures and self._access.from_head:
                logger.info("Host %s is reachable.", self.host.name)
            failures = 0
            self._link = link
            self._note(None)
            self.flush_stops()
            if self.is_closed or self._is_outdated:
                link.close()
            link.broken.wait()
            if not self._is_outdated:
                self._note(TransientError(link.failure))

    def reconfigure(self, host: HostSpec, hops: Hops | None) -> None:
        """Nodes do not notice: they run under supervisors of their own."""
        self.host, self.hops, self._is_outdated = host, hops, True
        self.drop_link("the cluster file has changed")

    def _note(self, error: SlotsError | None) -> None:
        name = self.host.name
        with self._cache.changed:
            if error and not self.is_closed:
                off = self.is_off
                if self._access.from_head and not off and self._cache.unseen(name) is None:
                    logger.warning("Host %s is unreachable: %s", name, error.message)
                self._cache.lose(name, State.OFF if off else State.UNREACHABLE, error.message)
            self.error = error
            self.attempts += 1
            self._cache.changed.notify_all()

    def current_hops(self) -> Hops:
        login = self.host.login
        if login is None:
            return ()
        key_name = f"gce/{self.host.vm}" if self.host.vm else ""
        if self.vm:
            address = self.vm.address(login)  # Raises while the VM is not running.
            if not login.address:
                hops = self.hops or resolve(replace(login, address=address), key_name)
                return (*hops[:-1], replace(hops[-1], hostname=address))
        return self.hops or resolve(login, key_name)

    def _hear(self, snapshot: Snapshot) -> None:
        if not self.is_closed:
            self._cache.hear(self.host.name, snapshot)

    def _connect(self) -> Link:
        host, access, hops = self.host, self._access, self.current_hops()
        self.connect_s = sum(hop.connect_s for hop in hops)
        channel = access.dial(host, hops, access.from_head)
        self.key_file = channel.key_file
        link = Link(host.name, channel, self._hear, self.runtime)
        try:
            ask_shell = host.counts_gpus and not access.from_head  # The plan has the count.
            self.facts = link.call(calls.Open(host.settings, ask_shell, access.read_only))
            slots = tuple(self._slots_for(host.name, self.facts))
            link.call(calls.Watch(slots, self.vm.spot_notice_s if self.vm else 0))
        except BaseException:
            link.close()
            raise
        return link

    def link(self) -> Link:
        """The live link, after one more attempt to make it if need be."""
        if not self.up and (self.error is None or isinstance(self.error, TransientError)):
            seen = self.attempts + (self.error is None and self.attempts > 0)
            self.nudge()

            def is_decided() -> bool:
                return self.up or self.attempts > seen or self.is_closed

            if not self._cache.wait(is_decided, CONTACT_S):
                self._cache.wait(is_decided, self.connect_s)
        if self.up and self._link:
            return self._link
        error = self.error or TransientError("no answer")
        raise type(error)(f"host {self.host.name}: {error.message}")

    def call(self, request: Request[R], timeout_s: float = CALL_S) -> R:
        return self.link().call(request, timeout_s)

    def insist(self, request: Request[R], timeout_s: float = CALL_S) -> R:
        """`call`, under `_retry`."""
        return _retry(self.call, self.runtime)(request, timeout_s)

    def flush_stops(self) -> None:
        """Deliver the terminations asked for so far. Any that fail go with the next link."""
        with self._flushing:
            while self.up and (stops := self._cache.unconfirmed_stops(self.host.name)):
                cause = next(iter(stops.values())).cause
                nodes = {node: stop.slot for node, stop in stops.items() if stop.cause == cause}
                try:
                    self.call(calls.StopNodes(nodes, cause))
                except Refused as error:
                    logger.warning("Host %s cannot end a node yet: %s", self.host.name, error)
                    return self.runtime.later(5, "ending nodes", self.flush_stops)
                except SlotsError:
                    return  # The link has broken, which is logged.
                self._cache.confirm_stops(self.host.name, nodes)

    def drop_link(self, why: str) -> None:
        if link := self._link:
            link.close(why)
        self.nudge()

    def close(self) -> None:
        self.is_closed = True
        if self.vm:
            self.vm.abandoned.set()
        self.drop_link("the link was closed")


def _as_ours(error: Exception) -> SlotsError:
    """A program or a file that cannot be opened here will not heal, and is no fault of the host."""
    if isinstance(error, SlotsError):
        return error
    if isinstance(error, PermissionError | FileNotFoundError) and error.filename:
        return SlotsError(describe(error))
    return TransientError(describe(error))
