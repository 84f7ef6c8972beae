"""An advisory lock between processes, for work that is wasteful but safe to do concurrently."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import locket

# Lustre without the flock mount option gives ENOSYS, and NFS without a lock daemon ENOLCK.
_UNSUPPORTED_ERRNOS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL})


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. On a file system without `flock`, run the block without the lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locket.lock_file(str(path)))
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
        yield
