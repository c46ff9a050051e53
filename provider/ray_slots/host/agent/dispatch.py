"""Which part of the host program answers which request."""

from __future__ import annotations

from ray_slots.host.agent import oom_policy
from ray_slots.host.agent.containers import Containers
from ray_slots.host.agent.log_files import LogFiles
from ray_slots.host.agent.probes import Probes
from ray_slots.host.agent.service import Host
from ray_slots.host.agent.streams import Streams
from ray_slots.protocol import calls, questions
from ray_slots.protocol.jobs import JobDesk
from ray_slots.protocol.messages import Handlers
from ray_slots.protocol.paths import host_dir


def add(handlers: Handlers, host: Host) -> None:
    handlers.add(calls.Claim, host.claim)
    handlers.add(calls.StopNodes, host.stop)
    handlers.add(calls.StopNodesRay, host.stop_ray)
    handlers.add(calls.SetTags, host.set_tags)
    handlers.add(calls.DrainSlots, host.drain)
    handlers.add(calls.NoteGivingWay, host.note_giving_way)
    handlers.add(calls.HandOnGpus, host.hand_on)
    handlers.add(calls.LowerNodesBarrier, host.lower_barrier)
    handlers.add(calls.Post, host.board.post)
    handlers.add(calls.RecordUsage, host.board.record_usage)
    handlers.add(calls.Usage, host.board.usage)
    handlers.add(calls.Cordon, host.cordon)
    handlers.add(calls.Uncordon, host.uncordon)
    handlers.add(calls.ResetFailures, host.reset_failures)
    handlers.add(calls.ClearCluster, host.forget)
    handlers.add(calls.Refresh, host.refresh)
    handlers.add(calls.Fence, host.fence)
    handlers.add(calls.CountSupervisors, host.supervised)
    handlers.add(calls.History, host.history)
    handlers.add(calls.Readings, host.readings)
    handlers.add(calls.Preloads, host.preloads)
    handlers.add(calls.ReloadPreloads, host.reload_preloads)
    handlers.add(calls.Starts, host.starts)
    handlers.add(calls.Put, host.put)
    handlers.add(calls.Get, host.get)
    handlers.add(calls.Discard, host.discard)

    containers = Containers(host)
    handlers.add(calls.EnterContainer, containers.enter)
    handlers.add(calls.FillContainers, containers.fill)
    handlers.add(calls.CopyInContainer, containers.copy)
    handlers.add(calls.RemoveContainers, containers.remove)

    logs = LogFiles(host)
    handlers.add(calls.HostLog, logs.of_host)
    handlers.add(calls.SlotLog, logs.of_slot)
    handlers.add(calls.StageLog, logs.of_stage)
    handlers.add(calls.JobLog, logs.of_job)

    JobDesk(host_dir(host.settings)).add_to(handlers)

    streams = Streams(host)
    handlers.add(calls.RunCommand, streams.run)
    handlers.add(calls.Connect, streams.connect)
    handlers.add(calls.Read, streams.read)
    handlers.add(calls.Write, streams.write)
    handlers.add(calls.Resize, streams.resize)
    handlers.add(calls.Close, streams.close)

    probes = Probes(host.settings)
    handlers.add(questions.Versions, probes.versions)
    handlers.add(questions.Reach, probes.reach)
    handlers.add(questions.TrySpeedups, probes.try_speedups)
    handlers.add(questions.TryImage, probes.try_image)
    handlers.add(questions.TryCommand, probes.try_command)
    handlers.add(questions.KilledAtLogout, probes.killed_at_logout)
    handlers.add(questions.StoppedOnOom, oom_policy.unit_that_would_stop)
    handlers.add(questions.FreeBlocks, probes.free_blocks)
    handlers.add(questions.Unwritable, probes.unwritable)
    handlers.add(questions.Listen, probes.listen)
    handlers.add(questions.Dial, probes.dial)
