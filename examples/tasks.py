"""Send work through three stages as Ray tasks. Each task starts a slot of its stage's type."""

import os
import time

import ray


@ray.remote(num_gpus=1)
def step(trail: list[str]) -> list[str]:
    time.sleep(1)
    slot, gpus = os.environ["RAY_SLOTS_SLOT"], os.environ["CUDA_VISIBLE_DEVICES"]
    return [*trail, f"{os.environ['RAY_SLOTS_TYPE']} on {slot} (GPU {gpus})"]


ray.init(logging_level="error", log_to_driver=False)
began = time.monotonic()
requests = [ray.put([]) for _ in range(4)]
for stage in ("encoder", "transformer", "decoder"):
    requests = [step.options(resources={stage: 1}).remote(each) for each in requests]
for number, trail in enumerate(ray.get(requests), 1):
    print(f"request {number}: {' -> '.join(trail)}")
print(f"done in {time.monotonic() - began:.1f} s")
