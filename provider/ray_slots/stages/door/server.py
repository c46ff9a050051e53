"""The front door's process. It has a table of where requests go, and outlives the controller."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import itertools
import json
import os
import resource
import socket
import sys

from prometheus_client import generate_latest

from ray_slots.model.door import DoorReport, DoorTable
from ray_slots.protocol import control, paths
from ray_slots.protocol.codec import decode, encode
from ray_slots.stages.door import aiohttp_parts, measures, routing
from ray_slots.stages.door.answering import OUT_OF_FILES, Answerer
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.pin_journal import PinJournal
from ray_slots.stages.door.pipelines import PipelineDesk
from ray_slots.system import locks, log, ports, procs, store

_TICK_S = 0.1
_TICKS_TO_WRITE = 5
_SHED = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Length: 45\r\n\r\nray-slots: the door has too many connections\n"
)


class Door:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._loop = asyncio.get_running_loop()
        journal = PinJournal(os.path.join(directory, paths.PINS_FILE))
        self._lanes = Lanes(journal, self._report_soon)
        self._desk = PipelineDesk(self._lanes, directory)
        self._server = aiohttp_parts.server(Answerer(self._lanes, self._desk, self._shed).answer)
        self._accepting: set[asyncio.Task[object]] = set()
        self._listener: socket.socket | None = None
        self._address: tuple[str, int] | None = None
        self._trouble = ""
        self._controller: asyncio.StreamWriter | None = None
        self._reported: DoorReport | None = None
        self._is_report_due = False
        self._metrics = b""
        self._spare = os.open(os.devnull, os.O_RDONLY)  # For when no descriptor is left.

    async def run(self, listener: socket.socket) -> None:
        await asyncio.start_unix_server(self._follow_controller, sock=listener, limit=2**26)
        await asyncio.gather(self._tick(), self._desk.runner.keep_tidy())

    async def _tick(self) -> None:
        for tick in itertools.count():
            await asyncio.sleep(_TICK_S)
            self._lanes.advance()
            self._report()
            if not tick % _TICKS_TO_WRITE:
                self._listen()
                self._write_metrics()
                self._desk.videos.tend()

    async def _follow_controller(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):  # Another will come.
            if control.trusted(writer.get_extra_info("socket")):
                while (line := await reader.readline()).endswith(b"\n"):
                    self._controller = writer
                    self._reported = None
                    self._lanes.configure(decode(DoorTable, json.loads(line)))
                    self._listen()
                    self._report()

    def _report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            self._loop.call_later(0.001, self._report)

    def _report(self) -> None:
        self._is_report_due = False
        writer = self._controller
        if writer and not writer.is_closing() and not writer.transport.get_write_buffer_size():
            report = DoorReport(self._lanes.table.serial, self._lanes.take_counts(), self._trouble)
            has_events = any(lane.has_events for lane in report.lanes.values())
            if report != self._reported or has_events:
                writer.write(json.dumps(encode(report)).encode() + b"\n")
            self._reported = report

    def _write_metrics(self) -> None:
        is_up = os.path.exists(os.path.join(self._directory, paths.PLAN_FILE))
        if is_up and self._metrics != (text := generate_latest(measures.REGISTRY)):
            with contextlib.suppress(OSError):  # A lack of room or of files has been reported.
                store.write_private(os.path.join(self._directory, paths.STAGE_METRICS_FILE), text)
                self._metrics = text

    def _listen(self) -> None:
        """Requests in flight go on, also on an address that is closed."""
        table = self._lanes.table
        wanted = (table.http.ip, table.http.port) if table.stages else None
        if self._listener and wanted != self._address:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        self._address = wanted
        self._trouble = ""
        if not wanted or self._listener:
            return
        family = ports.family(wanted[0])
        try:
            self._listener = socket.create_server(wanted, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            trouble = (
                f"the head cannot listen on {ports.join_address(*wanted)}"
                f" ({os.strerror(error.errno or 0).lower()}); free that address, or change"
                " `provider.http.listen`"
            )
            self._trouble = ". ".join(filter(None, [trouble, routing.serve_notice(table.http)]))
        else:
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        """asyncio's own server would leave clients waiting when no descriptor is left."""
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno in OUT_OF_FILES:
                self._shed(listener)
            return
        side = functools.partial(aiohttp_parts.ClientSide, self._server)
        task = self._loop.create_task(self._loop.connect_accepted_socket(side, connection))
        self._accepting.add(task)
        task.add_done_callback(self._accepting.discard)

    def _shed(self, listener: socket.socket | None = None) -> None:
        os.close(self._spare)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        log.note(f"all {limit} open files are in use, so new requests get a 503; raise `ulimit -n`")
        if listener:
            with contextlib.suppress(OSError), listener.accept()[0] as client:  # It has left.
                client.send(_SHED, socket.MSG_DONTWAIT)
                client.recv(2**16, socket.MSG_DONTWAIT)
        self._spare = os.open(os.devnull, os.O_RDONLY)


def main() -> None:
    """It is given the name of its socket, and the head's folder."""
    name, directory = sys.argv[1:]
    if not (listener := locks.take(name)):
        return
    listener.listen()
    if os.fork():  # Ray ends the children of a controller that dies.
        os._exit(0)
    procs.end_at_once_on_sigterm()
    log.begin(directory, "front door")
    sys.excepthook = lambda *error: log.crash("the front door", error)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()

    async def run() -> None:
        await Door(directory).run(listener)

    asyncio.run(run())
