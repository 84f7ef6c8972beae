"""The accuracy, CPU time and memory of megamorph's image processing, compared with greedy and ANTs.

    python benchmarks/anatomy.py --data DATA --yardsticks YARDSTICKS --peers PEERS/bin/python [PART ...]

Times are CPU seconds per scan on one thread. Those of megamorph include I/O; those of the peers cover only their own
calls. Memory is the peak of the largest process, in MB. Without --peers, only megamorph runs.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from anatomy_runs import (
    BenchmarkRunner,
    ProcessedStudy,
    measure_volumes,
    read_processed_study,
    read_table,
    resample_mask,
)
from measurement import TableRow, print_table, run_command, run_megamorph

from megamorph.simulate import simulate_cohort
from megamorph.storage.layout import STAGES

TUNING_SCAN_IDS = ("1000", "1002", "1004", "1007", "1009", "1119")
SCORING_VOXEL_MM = 1.5
GREEDY_ITERATIONS = 4
TIMING_SCAN_COUNT = 2  # For runs that only time a peer

type TitledTables = Iterator[tuple[str, Sequence[TableRow]]]


def write_miccai_tables(runner: BenchmarkRunner) -> dict[str, Path]:
    """Write tables of all expert-labelled scans, of those that the parameters were tuned on, and of the others."""
    full_table_path = runner.write_table("miccai", runner.read_dataset("miccai/participants.tsv"), "miccai")
    table = read_table(full_table_path)
    is_tuning = table.participant_id.isin(TUNING_SCAN_IDS)
    subsets = {"tuning": table[is_tuning], "held out": table[~is_tuning]}
    return {"all": full_table_path} | {
        name: runner.write_table(f"miccai {name}", subset, "miccai") for name, subset in subsets.items() if len(subset)
    }


def read_labeled_ixi(runner: BenchmarkRunner) -> pd.DataFrame:
    table = runner.read_dataset("ixi/participants.tsv")
    return table[table.participant_id.isin(runner.list_images("ixi/labels").participant_id)]


def write_peer_table(runner: BenchmarkRunner, table_path: Path, max_scans: int | None) -> Path:
    """Return a table of the first `max_scans` scans. A peer that runs on such a subset is timed but not scored."""
    if not max_scans:
        return table_path
    return runner.write_table(f"miccai first {max_scans}", read_table(table_path).head(max_scans))


def compare_costs(seconds: float, peer_seconds: float, peak_mb: float, peer_peak_mb: float) -> dict[str, float]:
    return {
        "CPU s": seconds,
        "peer's CPU s": peer_seconds,
        "times as fast": peer_seconds / seconds,
        "peak MB": peak_mb,
        "peer's peak MB": peer_peak_mb,
        "memory ratio": peak_mb / peer_peak_mb,
    }


def compute_percent_differences(reference: pd.Series, values: pd.Series) -> dict[str, float]:
    return {f"{name} %": 100 * (values[name] / reference[name] - 1) for name in reference.index}


def benchmark_registration(
    runner: BenchmarkRunner, voxel_sizes_mm: list[float], max_peer_scans: int | None
) -> TitledTables:
    tables = {name: path for name, path in write_miccai_tables(runner).items() if len(read_table(path)) > 1}
    scoring_table = write_peer_table(runner, tables["all"], max_peer_scans)
    timing_table = write_peer_table(runner, tables["all"], TIMING_SCAN_COUNT)
    peer_futures, study_futures = {}, {}
    for voxel_mm in sorted(voxel_sizes_mm, key=lambda voxel_mm: voxel_mm != SCORING_VOXEL_MM):
        table, iterations = (scoring_table, GREEDY_ITERATIONS) if voxel_mm == SCORING_VOXEL_MM else (timing_table, 1)
        output_directory = runner.work_directory / f"greedy-{voxel_mm:g}"
        arguments = (table, output_directory, "--voxel", voxel_mm, "--rounds", iterations)
        peer_futures[voxel_mm] = runner.submit_peer(runner.scripts_directory / "peer_template.py", *arguments)
        study_futures[voxel_mm] = runner.submit(runner.run_stages, tables["all"], voxel_mm, "kernel")

    def score_tool(tool: str, voxel_mm: float, deformations: Path) -> list[TableRow]:
        scores = runner.score_label_overlap(deformations, list(tables.values()))
        return [{"tool": tool, "mm": voxel_mm, "set": name, **row} for name, row in zip(tables, scores, strict=True)]

    stage_rows, accuracy_rows, speed_rows = [], [], []
    for voxel_mm in voxel_sizes_mm:
        study = study_futures[voxel_mm].result()
        stage_rows += [
            {"mm": voxel_mm, "stage": stage, "CPU s": study.seconds[stage], "peak MB": study.peak_mb[stage]}
            for stage in STAGES
        ]
        accuracy_rows += score_tool("megamorph", voxel_mm, study.export_maps("deformation"))
    yield "Stages on the labelled scans", stage_rows
    for voxel_mm in voxel_sizes_mm:
        if (peer_future := peer_futures[voxel_mm]) is None:
            continue
        greedy, study = peer_future.result(), study_futures[voxel_mm].result()
        iteration_seconds = float(np.mean(greedy["rounds"]))
        groupwise_seconds = study.seconds["template"] + study.seconds["register"]
        peak_mb = max(study.peak_mb["template"], study.peak_mb["register"])
        for task, seconds, peer_seconds in (
            ("template and register : four iterations", groupwise_seconds, GREEDY_ITERATIONS * iteration_seconds),
            ("one registration", study.seconds["register"], iteration_seconds),
        ):
            costs = compare_costs(seconds, peer_seconds, peak_mb, greedy["peak_mb"])
            speed_rows.append({"mm": voxel_mm, "task": task, **costs})
        if voxel_mm == SCORING_VOXEL_MM and not max_peer_scans:
            deformations = runner.work_directory / f"greedy-{voxel_mm:g}" / f"round-{GREEDY_ITERATIONS}"
            accuracy_rows += score_tool("greedy", voxel_mm, deformations)
    yield f"Overlap of expert labels, scored on a {SCORING_VOXEL_MM} mm grid", accuracy_rows
    yield f"Against greedy (except at {SCORING_VOXEL_MM} mm, one iteration on {TIMING_SCAN_COUNT} scans)", speed_rows


def benchmark_tissues(runner: BenchmarkRunner, max_peer_scans: int | None) -> TitledTables:
    subset_tables = write_miccai_tables(runner)
    full_table, peer_directory = subset_tables.pop("all"), runner.work_directory / "ants"
    peer_table = write_peer_table(runner, full_table, max_peer_scans)
    peer_future = runner.submit_peer(runner.scripts_directory / "peer_segment.py", peer_table, peer_directory)
    study = runner.submit(runner.run_stages, full_table, SCORING_VOXEL_MM, "kernel").result()

    def score_tool(tool: str, maps_directory: Path) -> list[TableRow]:
        subset_scores = runner.score_tissue_maps(maps_directory, list(subset_tables.values()))
        frame = pd.DataFrame(subset_scores)
        means = {tissue: float(np.average(frame[tissue], weights=frame.scans)) for tissue in ("gm", "wm")}
        overall = {"scans": int(frame.scans.sum()), **means, "worst": frame.worst.min()}
        scores = {"all": overall} | dict(zip(subset_tables, subset_scores, strict=True))
        return [{"tool": tool, "set": name, **row} for name, row in scores.items()]

    accuracy_rows, speed_rows = score_tool("megamorph", study.export_maps("tissues")), []
    if peer_future:
        ants = peer_future.result()
        accuracy_rows += [] if max_peer_scans else score_tool("N4 and Atropos", peer_directory)
        speed_rows = [
            compare_costs(study.seconds["segment"], ants["segment"], study.peak_mb["segment"], ants["peak_mb"])
        ]
    yield "Dice with expert tissue labels", accuracy_rows
    yield "Segmentation against N4 and Atropos, on 1 mm scans", speed_rows


def benchmark_masks(runner: BenchmarkRunner) -> TitledTables:
    table_path = runner.write_table("ixi labelled", read_labeled_ixi(runner), "ixi")
    maps_directory, dice = runner.submit(runner.export_tissue_maps, table_path).result(), {}
    for scan_id in read_table(table_path).participant_id:
        labels = nib.load(table_path.parent / "labels" / f"{scan_id}.nii.gz")
        actual, expected = resample_mask(maps_directory, scan_id, labels), np.asarray(labels.dataobj) > 0
        dice[scan_id] = 2 * (actual & expected).sum() / (actual.sum() + expected.sum())
    worst_id = min(dice, key=dice.__getitem__)
    row = {
        "scans": len(dice),
        "mean Dice": np.mean([*dice.values()]),
        "minimum": dice[worst_id],
        "worst scan": worst_id,
    }
    yield "Intracranial masks of the labelled IXI scans", [row]


def run_ixi(runner: BenchmarkRunner) -> tuple[ProcessedStudy, TableRow]:
    """Run the whole pipeline on IXI, and return the study with a row of its costs and accuracy."""
    table_path = runner.write_table("ixi", runner.read_dataset("ixi/participants.tsv"))
    study_path, targets = table_path.with_name("ixi.zarr"), () if runner.max_scans else ("age", "sex")
    result = run_megamorph("run", table_path, study_path, "--voxel", 2, *(f"--target={target}" for target in targets))
    row = {
        "scans": len(read_table(table_path)),
        "wall s": result.wall_seconds,
        "CPU s": result.cpu_seconds,
        "largest process MB": result.peak_mb,
        "all processes MB": result.total_peak_mb,
    }
    for target in targets:
        metrics = json.loads(run_megamorph("fit", study_path, "--target", target, "--json").stdout)["metrics"]
        row |= {f"{target} {name}": metrics[name] for name in ("mae", "r", "auc") if name in metrics}
    return read_processed_study(study_path, {"run": result.peak_mb}), row


def benchmark_ixi(runner: BenchmarkRunner) -> TitledTables:
    _, row = runner.submit(run_ixi, runner).result()
    yield "`megamorph run` on IXI at 2 mm, with all cores", [row]


def benchmark_pipeline(runner: BenchmarkRunner) -> TitledTables:
    peer_table = runner.write_table("ixi subset", read_labeled_ixi(runner).head(2 * TIMING_SCAN_COUNT), "ixi")
    peer_future = runner.submit_peer(Path(__file__).with_name("peer_pipeline.py"), peer_table, runner.scripts_directory)
    study, _ = runner.submit(run_ixi, runner).result()
    yield "Stages on IXI at 2 mm, in CPU s per scan", [study.seconds]
    if peer_future:
        peer = peer_future.result()
        peer_seconds = peer["segment"] + peer["affine"] + peer["deformable"]
        scan_seconds = study.seconds["ingest"] + study.seconds["segment"] + study.seconds["register"]
        tasks = {"to a frozen template": scan_seconds, "building it too": scan_seconds + study.seconds["template"]}
        rows = [
            {"task": task, **compare_costs(seconds, peer_seconds, study.peak_mb["run"], peer["peak_mb"])}
            for task, seconds in tasks.items()
        ]
        yield "File to features at 2 mm, against N4, Atropos and greedy (which are given the mask)", rows


def benchmark_quality_control(runner: BenchmarkRunner) -> TitledTables:
    tables = {name: runner.list_images(name) for name in ("heads", "not-usable")}
    tables["ds002748"] = runner.read_dataset("ds002748/participants.tsv")
    tables = {name: table.head(runner.max_scans or len(table)) for name, table in tables.items()}
    mixed_table_path = runner.work_directory / "mixed.tsv"
    pd.concat(tables.values())[["participant_id", "path"]].to_csv(mixed_table_path, sep="\t", index=False)
    mixed_future = runner.submit(runner.run_stages, mixed_table_path, 2, "register")
    miccai_future = runner.submit(runner.run_stages, write_miccai_tables(runner)["all"], SCORING_VOXEL_MM, "kernel")

    scans_by_id = {scan["id"]: scan for scan in mixed_future.result().scans}
    datasets = {name: [scans_by_id[scan_id] for scan_id in table.participant_id] for name, table in tables.items()}
    datasets |= {"miccai": miccai_future.result().scans, "ixi": runner.submit(run_ixi, runner).result()[0].scans}
    rejected = [{"set": name} | scan for name, scans in datasets.items() for scan in scans if scan["state"] != "done"]
    datasets["all usable sets"] = [scan for name, scans in datasets.items() if name != "not-usable" for scan in scans]
    rows = []
    for name, scans in datasets.items():
        rejected_fraction = np.mean([scan["state"] != "done" for scan in scans])
        rows.append({"set": name, "scans": len(scans), "flagged or failed %": 100 * rejected_fraction})
    yield "Quality control", rows
    yield "Scans that were flagged or failed", rejected


def benchmark_rescans(runner: BenchmarkRunner) -> TitledTables:
    table_path = runner.write_table("rescans", runner.read_dataset("miccai/rescans.tsv"))
    maps_directory = runner.submit(runner.export_tissue_maps, table_path).result()
    visit_counts, rows = read_table(table_path).participant_id.value_counts(), []
    for participant_id in visit_counts.index[visit_counts == 2]:
        first, second = (measure_volumes(maps_directory, f"{participant_id}_{visit}") for visit in (1, 2))
        rows.append({"participant": participant_id, **compute_percent_differences(first, second)})
    yield "Volumes of the second scan against the first", rows


def benchmark_skull_stripping(runner: BenchmarkRunner) -> TitledTables:
    """Strip IXI scans with their labels and the other heads with megamorph's mask, and compare the volumes."""
    table_paths = [
        runner.write_table("ixi labelled", read_labeled_ixi(runner), "ixi"),
        runner.write_table("heads", runner.list_images("heads")),
    ]
    futures, rows = {path: runner.submit(runner.export_tissue_maps, path) for path in table_paths}, []
    for table_path, future in futures.items():
        head_maps, table = future.result(), read_table(table_path).head(8)
        directory = runner.work_directory / f"{table_path.parent.name} stripped"
        directory.mkdir()
        stripped_table = table.assign(path=[str(directory / f"{scan_id}.nii") for scan_id in table.participant_id])
        for scan_id, path, stripped_path in zip(table.participant_id, table.path, stripped_table.path, strict=True):
            head, labels_path = nib.squeeze_image(nib.load(path)), table_path.parent / "labels" / f"{scan_id}.nii.gz"
            if labels_path.exists():
                mask = np.asarray(nib.load(labels_path).dataobj) > 0
            else:
                mask = resample_mask(head_maps, scan_id, head)
            nib.save(nib.Nifti1Image(head.get_fdata(dtype=np.float32) * mask, head.affine), stripped_path)
        brain_maps = runner.submit(
            runner.export_tissue_maps, runner.write_table(directory.name, stripped_table)
        ).result()
        for scan_id in table.participant_id:
            head_volumes, brain_volumes = measure_volumes(head_maps, scan_id), measure_volumes(brain_maps, scan_id)
            rows.append({"scan": scan_id, **compute_percent_differences(head_volumes, brain_volumes)})
    yield "Volumes of a stripped copy against the whole head", rows


def benchmark_simulated(runner: BenchmarkRunner, voxel_sizes_mm: list[float]) -> TitledTables:
    rows = []
    for voxel_mm in voxel_sizes_mm:
        cohort = simulate_cohort(runner.max_scans or 6, voxel_mm=voxel_mm, ventricles=2)
        table_path = runner.submit(cohort.write, runner.work_directory / f"simulated {voxel_mm:g}").result()
        maps_directory = runner.submit(runner.export_tissue_maps, table_path).result()
        truth = pd.read_csv(table_path.with_name("truth.tsv"), sep="\t", index_col="participant_id")
        errors = pd.DataFrame(
            compute_percent_differences(true_volumes, measure_volumes(maps_directory, str(scan_id)))
            for scan_id, true_volumes in truth.iterrows()
        )
        summaries = {"mean": errors.mean(), "largest": errors.apply(lambda column: column[column.abs().idxmax()])}
        rows += [{"mm": voxel_mm, "error": name, **summary} for name, summary in summaries.items()]
    yield "Volumes of simulated heads against their truth", rows


def main() -> None:
    parts: dict[str, Callable[[BenchmarkRunner], TitledTables]] = {
        "ixi": benchmark_ixi,
        "registration": lambda runner: benchmark_registration(runner, options.voxel, options.peer_scans),
        "tissues": lambda runner: benchmark_tissues(runner, options.peer_scans),
        "masks": benchmark_masks,
        "pipeline": benchmark_pipeline,
        "flags": benchmark_quality_control,
        "rescans": benchmark_rescans,
        "stripped": benchmark_skull_stripping,
        "simulated": lambda runner: benchmark_simulated(runner, options.voxel),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    default_data = os.environ.get("MEGAMORPH_DATA")
    parser.add_argument(
        "--data", type=Path, default=default_data, required=not default_data, help="default: $MEGAMORPH_DATA"
    )
    parser.add_argument("--yardsticks", type=Path, help="the peers' scripts and the scorers; default: next to the data")
    parser.add_argument("--peers", type=Path, help="the Python interpreter that has antspyx, picsl-greedy and nilearn")
    parser.add_argument("--voxel", type=float, action="append", help="may be repeated; default: 1, 1.5 and 2")
    parser.add_argument("--scans", type=int, help="the maximum number of scans of each set; fits no models")
    parser.add_argument("--peer-scans", type=int, help="time the peers on only this many scans, and do not score them")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent commands")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the studies and the peers' files")
    options = parser.parse_args()
    options.voxel = options.voxel or [1.0, 1.5, 2.0]
    if unknown_parts := set(options.parts) - set(parts):
        parser.error(f"unknown part: {', '.join(sorted(unknown_parts))}")
    selected_parts = [name for name in parts if name in options.parts or not options.parts]

    run_command(sys.executable, "-c", "from megamorph.anatomy import warm_up; warm_up()")
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(len(selected_parts)) as pool:
        data_directory = options.data.resolve()
        runner = BenchmarkRunner(
            data_directory=data_directory,
            scripts_directory=(options.yardsticks or data_directory.parent / "yardsticks").resolve(),
            work_directory=(options.keep or Path(temporary_directory, "work")).resolve(),
            peer_python=options.peers,
            max_scans=options.scans,
            job_count=options.jobs,
        )
        runner.work_directory.mkdir(parents=True)

        def run_part(name: str) -> None:
            for title, rows in parts[name](runner):
                if rows:
                    print_table(title, rows)

        if selected_parts[0] == "ixi":
            run_part(selected_parts.pop(0))  # It runs alone, because its wall time is reported.
        for future in [pool.submit(run_part, name) for name in selected_parts]:
            future.result()


if __name__ == "__main__":
    main()
