"""Folders that are built once and used by many."""

import asyncio
import os

import pytest

from ray_slots.system import shared_builds

GIB = 2**30


def builder(folder, size=1, builds=None, fails=False):
    async def build():
        folder.mkdir()  # Which fails if anything has been left there.
        await asyncio.sleep(0.2 if builds is not None else 0)
        if fails:
            raise RuntimeError("no such package")
        if builds is not None:
            builds.append(folder)
        return size

    return shared_builds.use(str(folder), build)


def test_of_several_that_come_together_one_builds_and_a_failed_build_is_made_again(tmp_path):
    builds, folder = [], tmp_path / "env"
    with pytest.raises(RuntimeError):
        asyncio.run(builder(folder, fails=True))

    async def together():
        return await asyncio.gather(*(builder(folder, builds=builds) for _ in range(4)))

    for use in asyncio.run(together()):
        use.close()
    assert builds == [folder]


def test_past_the_limit_the_least_recently_used_goes_but_never_one_in_use(tmp_path):
    with asyncio.run(builder(tmp_path / "in-use", 3 * GIB)):
        for age, name in enumerate(["in-use", "old", "recent"]):
            asyncio.run(builder(tmp_path / name, 3 * GIB)).close()
            os.utime(tmp_path / f"{name}.use", (age, age))
        asyncio.run(builder(tmp_path / "new", 3 * GIB)).close()
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {
        "in-use",
        "recent",
        "new",
    }


def test_one_that_a_cleaner_may_have_thinned_out_is_built_again(tmp_path):
    builds, folder = [], tmp_path / "env"
    asyncio.run(builder(folder)).close()
    os.utime(tmp_path / "env.size", (0, 0))
    asyncio.run(builder(folder, builds=builds)).close()
    assert builds == [folder]
