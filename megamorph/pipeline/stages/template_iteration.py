"""One iteration of the template stage, as a map-reduce graph over the sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import batched
from operator import add

from megamorph.anatomy.registration.template import (
    TEMPLATE_ITERATION_COUNT,
    Template,
    TemplateSums,
    compute_template_contribution,
    initialize_template,
    update_template,
)
from megamorph.exceptions import ScanError
from megamorph.parallel.compilation import load_compiled_kernels
from megamorph.parallel.executor import DaskExecutor, make_delayed_task
from megamorph.parallel.progress import ProgressCallback
from megamorph.parallel.timing import start_cpu_timer
from megamorph.pipeline.jobs import describe_failure
from megamorph.storage.arrays.images import ScanHandle, TemplateHandle
from megamorph.storage.arrays.values import hash_content, read_value, write_value
from megamorph.storage.layout import get_template_path, get_velocities_path
from megamorph.storage.store import StudyStore

_BRANCHING_FACTOR = 4
_MIN_LEAF_COUNT = 6

_get_initial_template = lru_cache(maxsize=1)(initialize_template)


@dataclass(frozen=True)
class TemplateState:
    """The stored template after `iteration` iterations, and the CPU time that they took."""

    store: StudyStore
    voxel_mm: float
    generation: int
    iteration: int = 0
    digest: str = ""
    cpu_seconds: float = 0.0

    @property
    def path(self) -> str:
        return get_template_path(self.iteration, self.generation)

    def read_template(self) -> Template:
        if self.iteration == 0:
            return _get_initial_template(self.voxel_mm)
        return TemplateHandle(self.store, self.path, self.digest).read()


@dataclass(frozen=True)
class _PartialSum:
    """The sums over some of the sample, and the CPU time that they took."""

    sums: TemplateSums
    cpu_seconds: float


def run_template_iteration(
    state: TemplateState, scans: Sequence[ScanHandle], executor: DaskExecutor, advance: ProgressCallback
) -> TemplateState:
    """Store the next template and return its state.

    The reduction tree depends only on the sample, so the floating-point sums do not depend on the workers.
    """
    scans_per_leaf = min(max(len(scans) // _MIN_LEAF_COUNT, 1), _BRANCHING_FACTOR)
    nodes, progress_tasks = [], []
    for batch in batched(scans, scans_per_leaf, strict=False):
        nodes.append(make_delayed_task("contribute", partial(_sum_contributions, state, batch)))
        progress_tasks.append(make_delayed_task("count", partial(_report_scan_count, len(batch)), nodes[-1]))
    while len(nodes) > _BRANCHING_FACTOR:
        groups = batched(nodes, _BRANCHING_FACTOR, strict=False)
        nodes = [make_delayed_task("sum", _add_partial_sums, *children) for children in groups]
    root = make_delayed_task("average", partial(_store_next_template, state), *nodes)
    digest, cpu_seconds = executor.compute_graph(root, progress_tasks, advance)
    return replace(state, iteration=state.iteration + 1, digest=digest, cpu_seconds=state.cpu_seconds + cpu_seconds)


def diagnose_scan(state: TemplateState, scan: ScanHandle) -> str | None:
    """Compute the contribution of one scan alone, and return its error message, if any."""
    try:
        _sum_contributions(state, [scan])
    except ScanError as error:
        return str(error)
    return None


def _sum_contributions(state: TemplateState, scans: Sequence[ScanHandle]) -> _PartialSum:
    load_compiled_kernels()
    get_cpu_seconds = start_cpu_timer()
    template = state.read_template()
    sums = reduce(add, (_compute_contribution(state, template, scan) for scan in scans))
    return _PartialSum(sums, get_cpu_seconds())


def _compute_contribution(state: TemplateState, template: Template, scan: ScanHandle) -> TemplateSums:
    """Return one scan's sums, and store its velocity as the starting point of the next iteration."""
    velocity = None
    if state.iteration > 0:
        path = f"{get_velocities_path(state.iteration)}/{scan.row_index}"
        velocity = read_value(state.store, path, scan.segmentation_hash)["velocity"]
    segmentation = scan.read_segmentation()
    try:
        velocity, sums = compute_template_contribution(segmentation, template, velocity)
    except Exception as error:
        raise ScanError(describe_failure(error)) from error
    if state.iteration + 1 < TEMPLATE_ITERATION_COUNT:
        path = f"{get_velocities_path(state.iteration + 1)}/{scan.row_index}"
        write_value(state.store, path, {"velocity": velocity}, scan.segmentation_hash)
    return sums


def _report_scan_count(scan_count: int, _leaf: _PartialSum) -> int:
    """Return `scan_count` once the leaf is computed, so that the client follows progress without fetching sums."""
    return scan_count


def _add_partial_sums(*partial_sums: _PartialSum) -> _PartialSum:
    get_cpu_seconds = start_cpu_timer()
    sums = reduce(add, (partial_sum.sums for partial_sum in partial_sums))
    return _PartialSum(sums, sum(partial_sum.cpu_seconds for partial_sum in partial_sums) + get_cpu_seconds())


def _store_next_template(state: TemplateState, *partial_sums: _PartialSum) -> tuple[str, float]:
    """Store the average of the sample, and return its digest and the CPU seconds of the whole iteration."""
    load_compiled_kernels()
    total = _add_partial_sums(*partial_sums)
    get_cpu_seconds = start_cpu_timer()
    template = update_template(state.read_template(), total.sums)
    digest = hash_content(template)
    write_value(state.store, get_template_path(template.iteration, state.generation), template, digest)
    return digest, total.cpu_seconds + get_cpu_seconds()
