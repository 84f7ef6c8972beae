"""Submit a study as a chain of AWS Batch jobs, with the `aws` command. The per-scan stages are array jobs.

python submit.py --queue QUEUE --shards 200 s3://bucket/participants.tsv s3://bucket/study.zarr -- --target age
"""

import argparse
import json
import subprocess

INGEST_OPTIONS = ("site", "voxel", "template", "table")
MEMORY_MIB_PER_CORE = 3072


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--queue", required=True)
    parser.add_argument("--shards", type=int, default=100, help="2 to 10,000")
    parser.add_argument("--cores", type=int, default=16, help="for the template, and for the kernels and models")
    for name in INGEST_OPTIONS:
        parser.add_argument(f"--{name}", help="as for megamorph")
    parser.add_argument("input")
    parser.add_argument("study")
    parser.add_argument("analysis", nargs="*", help="more options of `megamorph run`, after --")
    return parser.parse_args()


def submit_job(arguments: argparse.Namespace, command: list[str], *, is_array: bool, dependency_id: str | None) -> str:
    """Submit a job that runs a megamorph command after the job `dependency_id`, and return its ID."""
    core_count = 1 if is_array else arguments.cores
    job = {
        "jobName": f"megamorph-{command[0]}",
        "jobQueue": arguments.queue,
        "jobDefinition": "megamorph",
        "dependsOn": [{"jobId": dependency_id}] if dependency_id else [],
        "containerOverrides": {
            "command": ["megamorph-job", str(arguments.shards), *command],
            "resourceRequirements": [
                {"type": "VCPU", "value": str(core_count)},
                {"type": "MEMORY", "value": str(MEMORY_MIB_PER_CORE * core_count)},
            ],
        },
    }
    if is_array:
        job["arrayProperties"] = {"size": arguments.shards}
    aws_command = ["aws", "batch", "submit-job", "--output", "json", "--cli-input-json", json.dumps(job)]
    job_id = json.loads(subprocess.check_output(aws_command))["jobId"]
    print(job["jobName"], job_id)
    return job_id


def main() -> None:
    arguments = parse_arguments()
    ingest_arguments = [arguments.input, arguments.study]
    ingest_arguments += [f"--{name}={value}" for name in INGEST_OPTIONS if (value := getattr(arguments, name))]
    workers_option = f"--workers={arguments.cores}"
    job_id = None
    for is_array, command in [
        (True, ["ingest", *ingest_arguments]),
        (True, ["segment", arguments.study]),
        (False, ["template", arguments.study, workers_option]),
        (True, ["register", arguments.study]),
        (False, ["run", *ingest_arguments, workers_option, *arguments.analysis]),
    ]:
        job_id = submit_job(arguments, command, is_array=is_array, dependency_id=job_id)


if __name__ == "__main__":
    main()
