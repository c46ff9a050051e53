"""Ordinary Ray programs for four GPUs. As a driver, this runs one and prints how long it took.

Their work is a sleep, so that the time shows only what the cluster adds.
"""

import sys
import tempfile
import time

import ray

WORK_S = 10


def tune(trials=24, seconds=WORK_S):
    import ray.tune

    def trial(_):
        time.sleep(seconds)
        return {"loss": 0}

    ray.tune.Tuner(
        ray.tune.with_resources(trial, {"gpu": 1, "cpu": 0}),
        tune_config=ray.tune.TuneConfig(num_samples=trials),
        run_config=ray.tune.RunConfig(storage_path=tempfile.mkdtemp(), verbose=0),
    ).fit()


def long_sweep():
    tune(trials=24, seconds=15)


def train():
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer

    workers = {"num_workers": 4, "use_gpu": True, "resources_per_worker": {"GPU": 1}}
    TorchTrainer(
        lambda: time.sleep(6 * WORK_S),
        scaling_config=ray.train.ScalingConfig(**workers),
        torch_config=TorchConfig(backend="gloo"),
        run_config=ray.train.RunConfig(storage_path=tempfile.mkdtemp()),
    ).fit()


def data():
    import ray.data

    def prepare(batch):
        time.sleep(1)
        return batch

    class Model:
        def __call__(self, batch):
            time.sleep(WORK_S)
            return batch

    rows = ray.data.range(24, override_num_blocks=24).map_batches(prepare)
    pool = ray.data.ActorPoolStrategy(size=4)
    options = {"batch_size": 1, "num_gpus": 1, "num_cpus": 0, "compute": pool}
    assert rows.map_batches(Model, **options).count() == 24


def stages():
    @ray.remote(num_cpus=0)
    def step(*_):
        time.sleep(WORK_S)
        return bytes(2**20)

    encoder = decoder = step.options(num_gpus=1)
    transformer = step.options(num_gpus=2)
    ray.get([decoder.remote(transformer.remote(encoder.remote())) for _ in range(6)])


if __name__ == "__main__":
    ray.init(address="auto", logging_level=40, log_to_driver=False)
    began = time.monotonic()
    globals()[sys.argv[1]]()
    print(f"\nRESULT {time.monotonic() - began}", flush=True)
