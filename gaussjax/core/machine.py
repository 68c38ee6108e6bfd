"""Every constant that depends on the machine, with its reason. None of them changes a result."""

import functools
import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil


class Budget(NamedTuple):
    """How much a kind of device takes at once."""

    chunk_bytes: int  # Scratch space for the chunk of rows that a kernel works on.
    chunk_rows: int
    block_bytes: int  # The rows that one call takes, when Python drives.
    cache_bytes: int = sys.maxsize  # What a chunk aims for, where staying in the cache is faster.
    multiple: int = 0  # A long chunk is a multiple of this many rows, so that every load is wide.
    unit: int = 16  # Otherwise it is an odd multiple of these, or transposed it would evict itself.

    def rows(self, n_rows: int, row_bytes: int, fewest: int) -> int:
        """The size of equal chunks that suit the device, and hold this many rows among them."""
        cached = max(self.cache_bytes // row_bytes, FEWEST_CACHED_ROWS)
        most = max(min(self.chunk_bytes // row_bytes, cached, self.chunk_rows), fewest)
        even = math.ceil(n_rows / max(math.ceil(n_rows / most), 1))
        if self.multiple and even > 4 * self.multiple:
            even += -even % self.multiple
        elif even > 128:
            even = self.unit * (-(-even // self.unit) | 1)
        return min(even, n_rows)


# A CPU wants a chunk in its cache, and a block for each core. An accelerator wants enough work in
# each kernel to hide the launch.
CPU = Budget(chunk_bytes=3 << 20, chunk_rows=4112, block_bytes=2 << 20)
ACCELERATOR = Budget(chunk_bytes=448 << 20, chunk_rows=1 << 24, block_bytes=1 << 30, multiple=2048)

# When each core has a block of its own, a pass should stay in that core's cache, and its products
# should be too small for XLA to share out. But a product takes 64 rows at a time, and is slow with
# fewer than the last figure.
ONE_CORE, FEWEST_CACHED_ROWS = CPU._replace(cache_bytes=256 << 10, unit=64), 144

# Inside one program only XLA's own threads can share the work, and they need a chunk this long. It
# is for work with no reduction over a short axis, which is many times slower in so long a chunk.
ALL_CORES = CPU._replace(chunk_bytes=6 << 20, chunk_rows=65_000)

# A third of a query's scratch is residuals, which its products need well within a cache of 1 MB.
QUERY = CPU._replace(cache_bytes=2500 << 10)

# In a chunk of more rows than this, reverse mode finds Δ² again and does not keep its residuals.
LONG_CHUNK_ROWS = 16_000

# The members of a batch of models are taken so many at a time that they fill about these floats.
BATCH_FLOATS = 1 << 20

# The data sets that a bootstrap draws at once.
REPLICATE_BYTES = 256 << 20

# A shorter chunk leaves the vector lanes idle, and a shorter block spends its time on its results.
FEWEST_CHUNK_ROWS = 64
FEWEST_BLOCK_ROWS = 1024

# A job is small if a step has at most this many rows and multiplications, which take about as long
# as Python's share of a step would. It then runs as one compiled loop on one short-chunked block.
SMALL_ROWS = 8192
SMALL_WORK = 2e7
SMALL_CHUNK_ROWS = 160

# A small job is compiled for a K that is a power of 2, and for no fewer components than this if a
# step then takes at most this many multiplications.
FEWEST_COMPONENTS, TINY_WORK = 8, 1.5e6

# Python looks in on a compiled loop after this many steps or multiplications, so that Ctrl-C is
# heard. The second figure takes a large accelerator under a second.
STEPS_PER_CALL, WORK_PER_CALL = 256, 1e13

# A plain run on a CPU is shown to its watcher after this many, or a few tenths of a second.
WORK_PER_LOOK = 4e10

# The most steps in lanes that Python queues at once. Those beyond a run's end cost only the calls.
STEPS_QUEUED = 8

# NumPy runs k-means on the sample, unless an accelerator is at hand and a step has more
# multiplications than this. One fit then about repays the compilation.
MOST_FOR_NUMPY = 2e7

# Rows travel to an accelerator in this many parts of a block, so that only the last is padded.
PARTS_SENT = 16

# Up to this many rows, only the centred kernel repays its compilation. In a program for a CPU, the
# same holds up to `SMALL_WORK`.
FEWEST_ROWS_FOR_KERNELS = 2048

# A lane of a sum takes in this many rows of a strip, for each time that it is written.
ROWS_IN_LANE = 8

# A CPU's elementwise loops are unrolled over the columns. With full covariances their code grows
# with the square of those, and somewhat beyond this many it is no longer vectorised.
MOST_UNROLLED_COLUMNS = 25

# Wider rows are whitened this many columns at a time, which stay in the nearest cache, and their
# scatter is summed in blocks with this side. Beyond the last figure a tile leaves the second cache.
PANEL_COLUMNS, PANEL_BLOCK, MOST_PANEL_COLUMNS = 11, 4, 256

# A diagonal scatter is summed for this many columns at a time, which fill the registers.
BAND_COLUMNS = 8

# A run prefers sorted tiles to other kernels if each row adds to this many sums, and a step to this
# many. With fewer, what pruning saves repays neither the sort nor more seconds of compiling.
SUMS_WORTH_SORTING = 1400, 1e8

# If over this share of the components matter to a tile, it is faster to take them all together.
CROWDED_TILES = 0.5

# The strip of rows that the lane kernel takes if its loop is not one kernel, so as to repay some
# thirty launches.
LONG_STRIP = 2176

# From this many components up, an accelerator gains by listing the pairs that matter.
FEWEST_PAIRED = 8

# But if over this share of all the pairs matter, it does better with two dense products.
CROWDED = 1 / 6

# Hopper's kernels take at least this many rows. A tile's residuals must fit its registers, and a
# group's variances its shared memory, which bounds the columns.
HOPPER_ROWS, HOPPER_DENSE_COLUMNS, HOPPER_DIAGONAL_COLUMNS = 4096, range(5, 129), range(5, 1025)

# The components and the rows that a block of threads takes, for diagonal covariances.
HOPPER_DIAGONAL = 16, 512

# The rows that it takes where they are narrow: 16 for each thread, to repay summing over threads.
HOPPER_NARROW_TILE = 2048

# The most that a sorted copy of the rows may take. Larger data is walked as it lies.
SORTED_COPY_BYTES = 1 << 30

# A memory map of up to this share of the memory is loaded, and a larger one is streamed.
LOADED_SHARE = 1 / 32

# Anderson mixing keeps sixteen copies of the parameters, so larger models jump without it.
MOST_MIXED_PARAMETERS = 1 << 18

# XLA is slow to reduce a short first axis, so one this short is combined a slice at a time.
SHORT_AXIS = 16

# Narrow rows are laid side by side to about this many values for a reduction, in NumPy and in XLA.
SIDE_BY_SIDE = 2048, 256

# Up to this many columns, Δ² is summed term by term in one fused loop, and not by a product. The
# same holds for the whitened rows themselves up to the second figure.
NARROW_ROW, TINY_ROW = 16, 4

# The columns that a diagonal Δ² takes in one turn of its loop, on a CPU and on an accelerator,
# and those that the accelerator takes in one launch. More would not fit a CPU's registers.
CPU_TERMS, ACCELERATOR_TERMS, LAUNCH_TERMS = 16, 128, 32

# Wider rows are whitened for so few components at a time that they have this many columns in all.
GROUP_COLUMNS = 512

# Up to this size, elimination in plain JAX beats the cost of calling LAPACK.
SMALL_MATRIX = 12

# A triangular solve of this size wakes OpenBLAS's threads. They then spin for long enough to halve
# the speed of the pass that follows.
WAKES_BLAS = 32

# So do eigenvalues, which cannot be found by blocks. A plain run with this many columns therefore
# keeps BLAS to one thread. With more, the factorisations gain from threads of their own.
QUIET_BLAS = range(WAKES_BLAS, 512)

# jaxlib hands a batch of factorisations to its threads from 200,000 operations. This many D³ stay
# far below that.
SINGLE_THREADED_LAPACK = 4096


def compiler_options(hot: bool, platform: str) -> dict[str, Any]:
    """For a piece of a plain call. A `hot` one goes over many rows."""
    if platform == "gpu" and jax.__version_info__ < (0, 13):  # An unknown option is an error.
        # XLA would compile and time many versions of each reduction and product, for minutes.
        names = ("xla_gpu_experimental_enable_fusion_autotuner", "xla_gpu_enable_triton_gemm")
        return dict.fromkeys(names, False)
    if platform != "cpu":
        return {}
    # XLA keeps to 256-bit vectors unless it is told otherwise. It would also share each long loop
    # among threads of its own, which then compete with the driver's.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    passes = ["cpu-parallel-task-assigner"]
    if not hot:  # Small arrays gain nothing from these two, which take half the time to compile.
        passes.append("tree_reduction_rewriter")
        options |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return options | {"xla_disable_hlo_passes": ",".join(passes)}


def feature_parts(size: int) -> list[slice]:
    """A block's features, in parts whose products XLA keeps to one core.

    It would hand a longer product to its threads, which would then compete with the other blocks.
    Beyond a few parts, each product is long enough to repay that.
    """
    count = math.ceil(size / 400) if size <= 3200 else 1
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def fits_lanes(k: int, n_features: int, sums_each: int, dense: bool, plain: bool) -> bool:
    """Whether the lane kernel beats products, which gain more from each further sum."""
    few_enough = 32  # Bayes' rule is unrolled over the components.
    most_sums = 2400 if sums_each <= 100 else 0  # In memory, the lanes must stay in the cache.
    if dense and n_features <= MOST_UNROLLED_COLUMNS and sums_in_registers(plain):
        # Inside a program only products have all the cores, so they win sooner.
        most_sums = max(most_sums, 5000 if plain else 1000)
    return k <= few_enough and k * sums_each <= most_sums


def strip_rows(plain: bool) -> int:
    """Few enough to stay in the nearest cache, and enough to repay adding up a register's lanes."""
    return 512 if sums_in_registers(plain) else 256 if compiles_loops_whole(plain) else LONG_STRIP


def register_block(dense: bool) -> int:
    """The columns on a side of a block of sums, which then fill most of 32 vector registers."""
    return 5 if dense else 10


def singly_rows(n_features: int, itemsize: int, dense: bool) -> int:
    """Each component reads such a tile anew, and should find it or a panel in the nearest cache."""
    column_bytes = 2048 if n_features > 12 else 4096 if n_features > 4 else 8192
    if not dense and n_features > MOST_UNROLLED_COLUMNS:  # It does little with what it has read.
        column_bytes = 1024
    return column_bytes // itemsize + 16


def tile_rows(n_features: int, k: int) -> int:
    """The rows in a tile: enough to repay a kernel's launch, and few enough to be much alike."""
    if n_features <= 4:
        return 4112 if k <= 32 else 1040
    return 400 if n_features > 24 else 1040 if k <= 32 else 272


def group_size(n_features: int, k: int, dense: bool) -> int:
    """How many components the pruned kernel tries on a tile at once, for the same two reasons."""
    return (4 if n_features <= 8 else 2) if dense else 4 if k <= 32 else 8


def pairs_in_tile(k: int, n_rows: int) -> int:
    """Enough for a product to fill an accelerator's block, and few beside a component's rows."""
    return min(max(1 << (n_rows // (4 * k)).bit_length(), 64), 1024)


def hopper_tiles(k: int, n_features: int) -> tuple[int, int, int]:
    """For a block of threads: the components that fill 48 kB, a tile's rows, and its tiles."""
    tile = 128 if n_features <= 32 else 64
    return min(max(8192 // n_features**2, 1), 8, k), tile, 1024 // tile


def device() -> Any:
    """Where arrays go unless they are placed."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else _first_device(chosen)


@functools.cache
def _first_device(backend: str | None) -> Any:
    return jax.local_devices(backend=backend)[0]


def is_cpu() -> bool:
    return device().platform == "cpu"


def host() -> Any:
    """The CPU, unless JAX has been told to do without it."""
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return _first_device("cpu") if "cpu" in allowed else device()


def is_hopper() -> bool:
    return getattr(device(), "compute_capability", None) == "9.0"


def has_kernels(dtype: Any) -> bool:
    """Whether to use those in Mosaic GPU. It is experimental, so JAX's releases are listed."""
    return dtype == "float32" and jax.__version_info__[:2] == (0, 11) and is_hopper()


def compiles_loops_whole(plain: bool) -> bool:
    """Whether to use `fusion.as_one_kernel`. It is not documented, so JAX's releases are listed.

    A caller's program may be split over several devices without showing it.
    """
    return jax.__version_info__ < (0, 13) and (plain or jax.device_count() == 1)


def sums_in_registers(plain: bool) -> bool:
    """Whether XLA vectorises `fusion.sums_in_registers`, as it does only in such a whole loop."""
    return jax.__version_info__ < (0, 12) and compiles_loops_whole(plain)


def has_float64() -> bool:
    return device().platform != "tpu"


def cores() -> int:
    """Those that this process is allowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
]


def memory_bytes() -> int:
    """What arrays can take on the device. psutil alone would ignore a container's limit."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    host = min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdecimal())])
    return (device().memory_stats() or {}).get("bytes_limit") or host
