"""Random generators in forks: those that chance seeded get a new seed, the others keep theirs."""

from __future__ import annotations

import gc
import random
import secrets
import sys
from typing import Any

from ray_slots.host.preload import imports


class RandomSeeds:
    """Make this before the imports."""

    def __init__(self) -> None:
        self._real = random.Random.seed, random.seed, secrets.randbits
        self._common: Any = random.seed.__self__  # type: ignore[attr-defined]
        self._by_chance = {self._common: True}  # Python's generators.
        self._drawn: set[int] = set()  # NumPy draws its seeds through `secrets`.
        self._numpys: list[Any] = []
        self._torchs_seed: int | None = None
        self._is_watching = True

        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            if self._is_watching:
                self._by_chance[generator] = a is None
            self._real[0](generator, a, version)

        def randbits(k: int) -> int:
            value = self._real[2](k)
            if self._is_watching:
                self._drawn.add(value)
            return value

        self._use(seed, seed.__get__(self._common), randbits)
        imports.after("torch", self._note_torch)

    def _use(self, *functions: Any) -> None:
        random.Random.seed, random.seed, secrets.randbits = functions  # type: ignore[method-assign]

    def _note_torch(self) -> None:
        if self._is_watching:
            self._torchs_seed = sys.modules["torch"].initial_seed()

    def stop(self) -> None:
        self._is_watching = False
        self._use(*self._real)
        self._common_state = random.getstate()
        if numpy := sys.modules.get("numpy.random"):
            every = (each for each in gc.get_objects() if numpy.BitGenerator in type(each).__mro__)
            self._numpys = [each for each in every if self._was_drawn(each._seed_seq)]

    def _was_drawn(self, sequence: Any) -> bool:
        entropy = getattr(sequence, "entropy", None)
        return isinstance(entropy, int) and entropy in self._drawn

    def renew(self) -> None:
        """In a fork."""
        random.setstate(self._common_state)  # Python has reseeded it, whether or not it should.
        for generator in (each for each, by_chance in self._by_chance.items() if by_chance):
            generator.seed()
        for generator in self._numpys:
            generator.__init__()
        if (torch := sys.modules.get("torch")) and torch.initial_seed() == self._torchs_seed:
            torch.default_generator.seed()
