"""The pipeline as Ray Serve deployments. Serve adds replicas, and each replica starts a slot."""

import os
import threading

import ray
from load import rise_and_fall
from model import STAGES
from ray import serve

SCALING = {
    "min_replicas": 1,
    "max_replicas": 2,
    "target_ongoing_requests": 2,
    "upscale_delay_s": 1,
    "downscale_delay_s": 20,  # Or a short lull cancels a replica that is still starting.
    "look_back_period_s": 3,
    "metrics_interval_s": 0.5,
}


@serve.deployment(max_ongoing_requests=16)
class Stage:
    def __init__(self, work):
        self.work = work
        self.device = threading.Lock()  # One request at a time, as on a GPU.

    def __call__(self, value):
        with self.device:
            return self.work(value)


def transformers():
    deployment = serve.status().applications["transformer"].deployments["Stage"]
    return deployment.replica_states.get("RUNNING", 0)


def main(**options):
    ray.init(address="auto", logging_level="error", ignore_reinit_error=True)
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    handles = []
    for name, work in STAGES.items():
        slot = {"num_cpus": 0, "num_gpus": 1, "resources": {name: 1}}
        slot["runtime_env"] = {"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}}
        stage = Stage.options(
            ray_actor_options=slot,
            autoscaling_config=SCALING if name == "transformer" else None,
            logging_config={"enable_access_log": False},
        )
        handles.append(serve.run(stage.bind(work), name=name, route_prefix=None))

    def generate(value):
        for handle in handles:
            value = handle.remote(value).result(timeout_s=60)
        return value

    try:
        rise_and_fall(generate, transformers, **options)
    finally:
        serve.shutdown()


if __name__ == "__main__":
    main()
