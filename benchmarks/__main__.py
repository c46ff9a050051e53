"""`make bench`: ray-slots against Ray's `local` provider, in one run."""

from pathlib import Path

from benchmarks import (
    chart,
    containers,
    fleet_size,
    jobs,
    latency,
    links,
    model,
    outages,
    runner,
    speedups,
)
from benchmarks.sharing import colleagues, plain_ray, sizes
from benchmarks.stages import served_model

SECTIONS = {
    "model": model.measure,
    "uvicorn": served_model.measure,
    "launch": latency.launch,
    "burst": latency.burst,
    "join": sizes.join,
    "trace": sizes.trace,
    "rounds": sizes.rounds,
    "colleague": lambda count: colleagues.two(count, options.timeline),
    "programs": plain_ray.programs,
    "tune": plain_ray.beside_a_sweep,
    "jobs": jobs.measure,
    "queue": jobs.long_queue,
    "fairness": colleagues.three,
    "slurm": colleagues.three_on_slurm,
    "containers": containers.measure,
    "updown": latency.up_and_down,
    "speedups": speedups.measure,
    "size": fleet_size.measure,
    "copy": links.copy,
    "silence": links.silence,
    "storage": outages.storage,
    "cut": outages.cut,
}
parser = runner.parser(__doc__, SECTIONS, samples=9)
parser.add_argument("--chart", metavar="OUT.svg", help="draw the launch times")
parser.add_argument("--timeline", metavar="OUT.svg", help="draw two clusters that share GPUs")
options = parser.parse_args()
usual = [each for each in SECTIONS if each not in ("speedups", "cut")]
result = runner.run(SECTIONS, options.only or usual, options)
if options.chart:
    Path(options.chart).write_text(chart.draw(result["figures"]))
