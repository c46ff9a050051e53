"""The guarantees, checked against what is really so on the simulated hosts."""

from ray_slots.model.lifecycle import READY, State
from ray_slots.protocol import records

_NOTICED_S = 90  # A fault that has passed may still be acted on, over a slow link.


class Judge:
    def __init__(self, clock):
        self.violations = []
        self.requested = 0  # Nodes, by any cluster.
        self.terminated = set()  # The ids that Ray has told the provider to end.
        self.excused = set()  # Those of nodes that an operator has drained, or that were killed.
        self.started = {}
        self._clock = clock
        self._listed = {}  # By Ray.

    def _fail(self, guarantee, text):
        self.violations.append(f"{self._clock.now:.1f} s: {guarantee}: {text}")

    def starting(self, node):
        for card in node.cards:
            for other in card.users:
                self._fail("a GPU has at most one node", f"{node.id} joins {other.id}")
        if node.id in self.started:
            self._fail("a change is safe to repeat", f"{node.id} has started twice")
        self.started[node.id] = self._clock.now
        if node.ray and len(self.started) > self.requested:
            self._fail("a change is safe to repeat", f"nobody asked for {node.id}")

    def ending(self, node, cause):
        if not (node.ray and node.ray.has_work(node.id)) or node.id in self.excused:
            return
        if not any(card.faulty_until > node.real_since - _NOTICED_S for card in node.all_cards):
            self._fail("healthy work is never ended", f"{node.id}: {cause}")

    def marked_dead(self, node):
        if not node.ending:
            self._fail("silence is not death", f"Ray was told that {node.id} has ended")

    def drained_with_group(self, node):
        self._fail("healthy work is never ended", f"{node.id} was drained under a group")

    def working(self, node, cards):
        for card in (card for card in cards if card not in node.cards):
            self._fail("a GPU has at most one node", f"{node.id} uses {card.uuid}, handed on")

    def handing_on(self, node, cards):
        in_ray = node.ray.nodes.get(node.id)
        used = in_ray.gpu_use(("task", "actor", "group", "holder")) if in_ray else ()
        for card in (card for card in cards if node.all_cards.index(card) in used):
            self._fail("a GPU has at most one node", f"{node.id} hands on {card.uuid}, in use")

    def check(self, hosts, clusters):
        nodes = [node for host in hosts for node in host.supervisors.values() if node.real_since]
        for node in nodes:
            if any(node in card.users for card in node.cards) and _is_free(node):
                self._fail("a slot is free only when all is gone", f"{node.id} is on {node.slot}")
        for each in (each for each in clusters if each.autoscaler.provider):
            own = [node for node in nodes if node.ray is each.gcs]
            self._check_listing(each.autoscaler.provider, each.gcs, own)

    def _check_listing(self, provider, gcs, nodes):
        """A node that the provider has reported, or that Ray had when the provider began."""
        live = provider.cache.live
        if self._listed.get(gcs, [None])[0] is not provider:
            is_blind = self._clock.now < gcs.silent_until + 2
            began = {i for i in gcs.nodes if self.started[i] < self._clock.now - 10}
            self._listed[gcs] = provider, set() if is_blind else began
        known = self._listed[gcs][1]
        for node in nodes:
            is_well = not node.ending and node.id not in self.terminated
            if is_well and node.id in known and node.id not in live:
                self._fail("silence is not death", f"{node.id} runs, and is no longer listed")
        known.update(node_id for node_id, view in live.items() if not view.pending)


def _is_free(node):
    try:
        return node.ledger.of_node(node.id).read().state in (*READY, State.COOLING)
    except records.Damaged:
        return False
