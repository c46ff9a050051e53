"""`make bench-stages`: what clients of the front door see."""

from benchmarks import runner
from benchmarks.stages import bottleneck, endurance, overhead, swaps, throughput, wake

SECTIONS = {
    "model": wake.measure,
    "overhead": overhead.measure,
    "throughput": throughput.measure,
    "sharing": swaps.sharing,
    "burst": swaps.burst,
    "llama": swaps.llamas,
    "torch": swaps.torches,
    "bottleneck": bottleneck.measure,
    "endurance": endurance.measure,
}
options = runner.parser(__doc__, SECTIONS, samples=5).parse_args()
runner.run(SECTIONS, options.only or list(SECTIONS), options)
