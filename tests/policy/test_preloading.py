import pytest

from ray_slots.model.preloads import Phase, PreloadKind, PreloadStatus
from ray_slots.policy import forking, preloading

READY, LOADING, DROPPED, FAILED = Phase.READY, Phase.LOADING, Phase.DROPPED, Phase.FAILED


@pytest.mark.parametrize(
    ("preloads", "kept"),
    [
        ([(READY, 5, 1), (READY, 5, 2)], "ab"),
        ([(READY, 6, 1), (LOADING, 5, 2)], "b"),
        ([(DROPPED, 6, 3), (READY, 5, 2)], "a"),
        ([(DROPPED, 6, 0), (READY, 5, 0)], "b"),
        ([(DROPPED, 11, 3), (READY, 5, 2)], "b"),
        ([(FAILED, 0, 3), (READY, 8, 2), (READY, 8, 1), (READY, 2, 0)], "bd"),
    ],
)
def test_the_most_recently_used_that_fit_are_kept(preloads, kept):
    statuses = [
        PreloadStatus(name, (), phase, size=size, used_at=used_at)
        for name, (phase, size, used_at) in zip("abcd", preloads, strict=False)
    ]
    assert preloading.kept(statuses, 10) == set(kept)


def test_the_agents_preload_takes_no_models_place():
    agents = PreloadStatus("agents", (), READY, size=5, used_at=2, kind=PreloadKind.AGENTS)
    model = PreloadStatus("model", ("weights",), READY, size=10, used_at=1)
    assert preloading.kept([agents, model], 10) == {"agents", "model"}


def test_the_pause_grows_to_an_hour():
    assert [preloading.pause_s(n) for n in (1, 2, 3, 5, 10**6)] == [1, 8, 64, 3600, 3600]


BEFORE = {"A": "1", "CUDA_VISIBLE_DEVICES": "0"}
COUNTED = {"readers": {forking.GPU_COUNT: "torch.cuda"}}


@pytest.mark.parametrize(
    ("env_use", "changes", "reason"),
    [
        ({}, {"A": "2", "B": "1", "PYTHONPATH": "x", "OMP_NUM_THREADS": "4"}, None),
        ({"readers": {"A": "m"}}, {"B": "1"}, None),
        ({"readers": {"A": "m"}}, {"A": "2"}, "m read A at import"),
        ({"readers": {"B": "m"}}, {"B": ""}, "m read B at import"),
        ({"readers": {"OMP_NUM_THREADS": "m"}}, {}, "m read OMP_NUM_THREADS at import"),
        ({}, {"LD_PRELOAD": "x"}, "LD_PRELOAD differs"),
        ({}, {"PYTHONHASHSEED": "0"}, "PYTHONHASHSEED differs"),
        ({}, {"PYTORCH_ALLOC_CONF": "x"}, None),
        ({"has_libraries": True}, {"PYTORCH_ALLOC_CONF": "x"}, "PYTORCH_ALLOC_CONF differs"),
        ({"scanners": {"library": False}}, {"B": "1"}, "library had every variable"),
        ({"scanners": {"library": False}}, {"RAY_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "3"}, None),
        ({"scanners": {"settings": True}}, {"RAY_SLOTS_RANK": "1"}, "settings had every variable"),
        ({"scanners": {"tqdm.utils": False, "urllib.request": True}}, {"B": "1"}, None),
        ({"scanners": {"fsspec.config": False}}, {"FSSPEC_S3": "1"}, "fsspec.config had every"),
        ({"scanners": {"urllib.request": True}}, {"https_proxy": "x"}, "urllib.request had every"),
        (COUNTED, {"CUDA_VISIBLE_DEVICES": "3"}, None),
        (COUNTED, {"CUDA_VISIBLE_DEVICES": ""}, "torch.cuda read the number of GPUs"),
    ],
)
def test_a_variable_stands_in_the_way_only_if_an_import_may_have_used_it(env_use, changes, reason):
    relied = forking.VariableUse(BEFORE, **env_use)
    found = forking.variable_obstacle(relied, {**BEFORE, **changes}, unsettled=["OMP_NUM_THREADS"])
    assert found.startswith(reason) if reason else found is None
