"""`make bench-stages`: what clients of the front door see."""

from benchmarks import runner
from benchmarks.stages import (
    bottleneck,
    endurance,
    overhead,
    pipelines,
    real_models,
    swaps,
    throughput,
    wake,
)

SECTIONS = {
    "model": wake.measure,
    "overhead": overhead.measure,
    "throughput": throughput.measure,
    "sharing": swaps.sharing,
    "burst": swaps.burst,
    "llama": swaps.llamas,
    "torch": swaps.torches,
    "slow-start": real_models.slow_start,
    "turns": real_models.turns,
    "batches": real_models.batches,
    "sweep": real_models.beside_a_sweep,
    "steps": real_models.three_steps,
    "sleep": real_models.sleep,
    "parallel": real_models.parallel,
    "pipeline": pipelines.splits,
    "transfer": pipelines.transfer,
    "bottleneck": bottleneck.measure,
    "endurance": endurance.measure,
}
options = runner.parser(__doc__, SECTIONS, samples=5).parse_args()
runner.run(SECTIONS, options.only or list(SECTIONS), options)
