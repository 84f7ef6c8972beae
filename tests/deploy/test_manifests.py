"""Offline validation of the Dockerfile and the deployment manifests."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.tools


def run_validator(program, *arguments):
    path = Path(os.environ["MEGAMORPH_TOOLS"], "bin", program)
    process = subprocess.run([path, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def make_strict_schema(schema):
    """Forbid unknown fields. Kubernetes silently drops them, so a misspelt field would otherwise pass."""
    if not isinstance(schema, dict):
        return schema
    if schema.get("x-kubernetes-int-or-string") or schema.get("format") == "int-or-string":
        return {"type": ["integer", "string"]}
    strict_schema = {
        key: make_strict_schema(value) for key, value in schema.items() if not key.startswith("x-") and key != "format"
    }
    if schema.get("type") == "object" and "properties" in schema:
        return {"additionalProperties": False} | strict_schema
    return strict_schema


def test_dockerfile_is_valid_and_not_root(deploy_directory):
    path = deploy_directory / "Dockerfile"
    run_validator("hadolint", path)
    assert [line for line in path.read_text().splitlines() if "USER" in line] == ["USER 1000"]


def test_compose_file_is_valid(deploy_directory):
    path = deploy_directory / "compose/compose.yaml"
    run_validator("check-jsonschema", "--builtin-schema", "vendor.compose-spec", path)


def test_batch_stack_is_valid(deploy_directory):
    run_validator("cfn-lint", deploy_directory / "aws-batch/stack.yaml")


def test_kubernetes_manifests_are_valid(deploy_directory, tmp_path):
    job, autoscaler, policy = yaml.safe_load_all((deploy_directory / "kubernetes/job.yaml").read_text())
    for resource in (job, autoscaler):
        (definition_path,) = Path(os.environ["MEGAMORPH_TOOLS"]).rglob(f"crds/{resource['kind'].lower()}.yaml")
        schema = yaml.safe_load(definition_path.read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        (tmp_path / "schema.json").write_text(json.dumps(make_strict_schema(schema["properties"]["spec"])))
        (tmp_path / "spec.json").write_text(json.dumps(resource["spec"]))
        run_validator("check-jsonschema", "--schemafile", tmp_path / "schema.json", tmp_path / "spec.json")
    # The resources that the operator creates from the job.
    cluster = job["spec"]["cluster"]["spec"]
    specs = [("Pod", component["spec"]) for component in (job["spec"]["job"], cluster["scheduler"], cluster["worker"])]
    specs.append(("Service", cluster["scheduler"]["service"]))
    resources = [{"apiVersion": "v1", "kind": kind, "metadata": {"name": "test"}, "spec": spec} for kind, spec in specs]
    (tmp_path / "resources.yaml").write_text(yaml.safe_dump_all([*resources, policy]))
    run_validator("kubernetes-validate", "--strict", tmp_path / "resources.yaml")
