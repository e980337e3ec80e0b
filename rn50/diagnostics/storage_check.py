"""Whether memory can cache a run's decoded squares, and if not, what the storage must deliver."""

from collections.abc import Iterator

from input_pipeline.loading.square_store import Squares
from rn50.buckets.paths import is_in_bucket
from rn50.cluster import host
from rn50.config import Config
from rn50.diagnostics import estimates
from rn50.startup.checks import Finding
from rn50.startup.devices import Devices
from rn50.text import in_units


def findings(config: Config, squares: Squares | None, devices: Devices) -> Iterator[Finding]:
    """Whether this host can cache a run's squares. Every host reads from all over the store."""
    if squares is None or config.data.resident:  # A resident run reads them once.
        return
    usage, size = host.read_memory(), config.data.smallest_size
    found = f"The decoded squares take {in_units(squares.nbytes)}"
    if is_in_bucket(squares.folder):
        remedy = "Every epoch fetches them again, so copy them to a local disk if the GPUs wait."
        yield Finding("squares", f"{found}, in a bucket.", remedy)
        return
    if squares.nbytes <= usage.free:
        yield Finding("squares", f"{found}, which memory can cache.")
        return
    uncached = squares.square_bytes * (1 - usage.free / squares.nbytes)  # Of an average image.
    count = devices.on_host
    speed = count * estimates.rough_h100_speed(size)
    yield Finding(
        "squares",
        f"{found}, and memory can cache only {in_units(usage.free)}. The rest needs a read rate of "
        f"{in_units(uncached * 1e4)}/s for every 10,000 images a second. ResNet-50 at {size} px "
        f"on {count} x H100 would need an estimated {in_units(uncached * speed)}/s.",
        "Check that the storage gives that. If not, ask for more memory (sbatch --mem-per-cpu), "
        "or prepare with a smaller --decoded_side.",
    )
