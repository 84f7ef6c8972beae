"""A temporary, writable copy of a read-only study, which consists of symbolic links to the study's files."""

import shutil
import tempfile
import uuid
import weakref
from pathlib import Path

from megamorph.io.object_store import StorageError
from megamorph.storage.store import StudyStore

# No analysis writes to these groups, so one link stands for all of their files.
_IMMUTABLE_GROUPS = ("images", "segmentations", "registrations")


def is_read_only(store: StudyStore) -> bool:
    """Return whether a write to `store` fails. Permission bits do not reveal that for mounts or buckets."""
    path = f"records/probe-{uuid.uuid4().hex}"
    try:
        store.write_object(path, b"")
        store.delete_object(path)
    except StorageError:
        return True
    return False


def create_scratch_copy(store: StudyStore) -> StudyStore:
    """Return a copy of a local study. A write replaces a link, never its target. It is deleted with the object."""
    assert store.directory is not None
    directory = Path(tempfile.mkdtemp(prefix="megamorph-"))
    scratch_store = StudyStore(directory)
    weakref.finalize(scratch_store, shutil.rmtree, directory, ignore_errors=True)
    with store.translate_errors():
        for parent, subdirectories, file_names in store.directory.walk():
            relative_path = parent.relative_to(store.directory)
            if relative_path == Path("records/leases"):
                continue
            linked_groups = [name for name in subdirectories if str(relative_path / name) in _IMMUTABLE_GROUPS]
            subdirectories[:] = [name for name in subdirectories if name not in linked_groups]
            (directory / relative_path).mkdir(exist_ok=True)
            for name in (*file_names, *linked_groups):
                (directory / relative_path / name).symlink_to(parent / name)
    return scratch_store
