"""The time of each command on a processed study, from the shell and as a method in an already running process.

The study needs the columns age and sex. The benchmark stores results in it, so use a copy.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measurement import print_table, run_megamorph

from megamorph import Study, load_model


def make_cases(study: Study, directory: Path) -> dict[str, tuple[list[object], Callable[[], object]]]:
    """Return each command's arguments and the equivalent Python call."""
    location, model_path, output = study.store.location, directory / "age.model", directory / "out"
    first_id = study.phenotypes["participant_id"].iloc[0]
    query, age, sex = f"participant_id == '{first_id}'", ["--target", "age"], ["--target", "sex"]
    image_path = output / "template_t1.nii.gz"
    return {
        "status": ([location], study.status),
        "segment": ([location], study.segment),
        "template": ([location], study.template),
        "register": ([location], study.register),
        "kernel": ([location], study.kernel),
        "include": ([location, first_id, "--undo"], lambda: study.include(first_id, undo=True)),
        "verify": ([location], study.verify),
        "fit": ([location, *age, "--save", model_path], lambda: study.fit("age", save=model_path)),
        "compare": ([location, *sex], lambda: study.compare("sex")),
        "about": ([model_path], lambda: load_model(model_path).about),
        "predict": (
            [model_path, location, "--out", directory / "predictions.tsv"],
            lambda: load_model(model_path).predict(study),
        ),
        "export template": ([location, "template", output], lambda: study.export("template", output)),
        "export volumes": ([location, "volumes", output], lambda: study.export("volumes", output)),
        "export jacobian": (
            [location, "jacobian", output, "--where", query],
            lambda: study.export("jacobian", output, where=query),
        ),
        "warp": (
            [location, image_path, "--from", "template", "--to", first_id, "--out", directory / "warped.nii"],
            lambda: study.warp(image_path, "template", first_id),
        ),
        "vbm": ([location, *age, "--out", output], lambda: study.vbm("age", output)),
        "weights": ([location, *age, "--out", output], lambda: study.weights("age", output)),
        "caricature": ([location, *age, "--out", output], lambda: study.caricature("age", output)),
        "network": ([location, *age, "--out", output], lambda: study.network("age", output)),
        "cluster": ([location, "--out", output], lambda: study.cluster(out=output)),
        "normative": ([location, "--out", output], lambda: study.normative(out=output)),
        "report": ([location], study.report),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--skip", nargs="+", default=[], metavar="COMMAND")
    options = parser.parse_args()
    logging.getLogger("megamorph").setLevel(logging.ERROR)

    study, rows = Study(options.study), []
    with tempfile.TemporaryDirectory() as directory:
        for name, (arguments, call_method) in make_cases(study, Path(directory)).items():
            if name in options.skip:
                continue
            result = run_megamorph(name.split()[0], *arguments)
            start_time = time.perf_counter()
            call_method()
            seconds = time.perf_counter() - start_time
            rows.append({"command": name, "shell, s": result.wall_seconds, "Python, s": seconds, "MB": result.peak_mb})
    print_table(f"{len(study.phenotypes):,} scans", rows)


if __name__ == "__main__":
    main()
