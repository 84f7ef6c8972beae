"""Checks that the scheduler and the workers run the same megamorph as the client."""

import hashlib
from functools import cache
from pathlib import Path

from distributed import Client

import megamorph
from megamorph.exceptions import MegamorphError


class VersionMismatchError(MegamorphError):
    """A process of the cluster has other source code than the client, and could compute other results."""


@cache
def get_build_id() -> str:
    """Return the version with a hash of the source files, since two checkouts of one version can differ."""
    digest = hashlib.blake2b(digest_size=4)
    for path in sorted(Path(megamorph.__file__).parent.rglob("*.py")):
        digest.update(path.read_text(encoding="utf-8").encode())
    return f"{megamorph.__version__}+{digest.hexdigest()}"


def check_build_id(process_name: str, process_build_id: str, client_build_id: str) -> None:
    if process_build_id != client_build_id:
        raise VersionMismatchError(
            f"{process_name} has megamorph {process_build_id} and the client has {client_build_id}. "
            "Install the same version on both."
        )


def check_cluster_versions(client: Client) -> None:
    """Check the scheduler and the connected workers at once, since another version may fail to unpickle a task."""

    def get_installed_build_id() -> str:  # Nested, so that it is pickled by value and runs without megamorph.
        try:
            import megamorph
        except ImportError:
            return "none"
        try:
            from megamorph.parallel.versions import get_build_id
        except ImportError:
            return str(megamorph.__version__)
        return get_build_id()

    check_build_id("The scheduler", client.run_on_scheduler(get_installed_build_id), get_build_id())
    for address, build_id in client.run(get_installed_build_id, on_error="ignore").items():
        check_build_id(f"The worker {address}", build_id, get_build_id())
