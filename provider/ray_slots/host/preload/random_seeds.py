"""Chance in forks. Generators that it seeded get a new seed, unless an import drew from them."""

from __future__ import annotations

import functools
import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ray_slots.host.preload import callers
from ray_slots.system import import_hooks

_NO_DRAWS = ("seed", "getstate", "setstate")


class _Generator(NamedTuple):
    name: str  # For a message. Empty if what is drawn from it is only a library's concern.
    state: Callable[[], object]
    unused: object  # Its state when chance had just seeded it.
    reseed: Callable[[], object]


class RandomSeeds:
    """Make this before the imports."""

    def __init__(self) -> None:
        self._by_chance: dict[object, _Generator] = {}
        self._given_seeds: set[object] = set()  # Of those, the ones that have been given one since.
        self._draws: list[str] = []  # Who has taken a random value.
        self._is_watching = True
        self._real_seed, common = random.Random.seed, vars(random)["_inst"]

        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._real_seed(generator, a, version)
            if self._is_watching and a is not None:
                self._given_seeds.add(generator)
            elif self._is_watching:
                maker = next(frame for frame in callers.stack() if frame.module != "random")
                self._add(generator, "its generator" if maker.is_own else "", generator.getstate)

        random.Random.seed = seed  # type: ignore[method-assign,assignment]
        self._add(common, "", common.getstate)

        def drawn(*_: object) -> None:  # Libraries draw from this one as they are imported.
            if common not in self._given_seeds:
                self._add(common, "", common.getstate)
                self._note_draw()

        draws = (name for name in random.__all__ if name.islower() and name not in _NO_DRAWS)
        self._spies = [
            *(callers.Spy(random, name, drawn) for name in draws),
            callers.Spy(random, "seed", functools.partial(self._seeded, common)),
            callers.Spy(os, "urandom", self._note_draw),
            callers.Spy(random, "_urandom", self._note_draw),
        ]
        import_hooks.after("numpy.random", self._watch_numpy)
        import_hooks.after("torch", self._watch_torch)

    def _add(self, key: Any, name: str, state: Callable[[], object], reseed: Any = None) -> None:
        self._by_chance[key] = _Generator(name, state, state(), reseed or key.seed)

    def _seeded(self, key: object, _: object, seed: object = None, *rest: object) -> None:
        (self._given_seeds.discard if seed is None else self._given_seeds.add)(key)

    def _note_draw(self, *_: object) -> None:
        if (caller := callers.caller()).is_own:
            self._draws.append(f"{caller.place} takes a random value")

    def _watch_numpy(self) -> None:
        def made(generator: Any, seed: object = None) -> None:
            if seed is None:
                is_own, bits = callers.caller().is_own, generator.bit_generator
                if is_own:
                    self._draws.pop()  # That was its seed.
                self._add(
                    bits, "its generator" if is_own else "", lambda: bits.state, bits.__init__
                )

        if self._is_watching:
            numpy = sys.modules["numpy.random"]
            self._add(numpy, "`numpy.random`", lambda: pickle.dumps(numpy.get_state()))
            seeded = callers.Spy(numpy, "seed", functools.partial(self._seeded, numpy))
            self._spies += [seeded, callers.Spy(numpy, "default_rng", made)]

    def _watch_torch(self) -> None:
        if self._is_watching:
            generator = sys.modules["torch"].default_generator
            self._torchs_seed = generator.initial_seed()
            name = "PyTorch's generator, as a new layer does,"
            self._add("torch", name, lambda: generator.get_state().tolist(), generator.seed)

    def stop(self) -> str | None:
        """What has been left to chance, and so must be in one fork alone."""
        self._is_watching = False
        random.Random.seed = self._real_seed  # type: ignore[method-assign]
        for spy in self._spies:
            spy.remove()
        self._common_state = random.getstate()
        if "torch" in self._by_chance and sys.modules["torch"].initial_seed() != self._torchs_seed:
            self._given_seeds.add("torch")
        for key, generator in list(self._by_chance.items()):
            if generator.state() != generator.unused and (
                generator.name or key in self._given_seeds
            ):
                del self._by_chance[key]
                if key not in self._given_seeds:
                    self._draws.append(f"an import draws from {generator.name} without a seed")
        return next(iter(self._draws), None)

    def renew(self) -> None:
        """In a fork."""
        random.setstate(self._common_state)  # Python has reseeded it, whether or not it should.
        for generator in self._by_chance.values():
            generator.reseed()
