"""Studies on file systems without hard links or `flock`, such as exFAT, SMB shares and Lustre without locking.

A seccomp filter makes the kernel return those file systems' errors, to native code and worker processes too.
"""

import platform
import subprocess
import sys

import pytest

from megamorph import Study
from megamorph.simulate import simulate_cohort

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

# Python and obstore make hard links with linkat. The older link call stays allowed, because glibc creates the
# semaphores of multiprocessing with it, in /dev/shm.
INSTALL_FILTER = """
import ctypes, errno, fcntl, os, struct, sys

LOAD_SYSCALL_NUMBER, JUMP_IF_EQUAL, RETURN, RETURN_ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2
SYS_LINKAT, SYS_FLOCK = 265, 73

errors = {{SYS_LINKAT: errno.{link_error}, SYS_FLOCK: errno.{flock_error}}}
instructions = [(LOAD_SYSCALL_NUMBER, 0, 0, 0)]
for number, error in errors.items():
    instructions += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, RETURN_ERRNO | error)]
instructions.append((RETURN, 0, 0, ALLOW))
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
header = struct.pack("HP", len(instructions), ctypes.addressof(program))
libc = ctypes.CDLL(None)
assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0) == 0

with open("probe", "w") as probe:
    for call, error in [
        (lambda: os.link("probe", "link"), errno.{link_error}),
        (lambda: fcntl.flock(probe, fcntl.LOCK_EX), errno.{flock_error}),
    ]:
        try:
            call()
        except OSError as failure:
            assert failure.errno == error
        else:
            sys.exit("the filter has no effect")
"""


def run_without_links_or_flock(code, directory, *, link_error="EPERM", flock_error="ENOSYS"):
    """Run Python `code` in a process in which, as in all its children, link and flock fail with these errno names."""
    setup = INSTALL_FILTER.format(link_error=link_error, flock_error=flock_error)
    process = subprocess.run([sys.executable, "-c", setup + code], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("link_error", "flock_error"), [("EPERM", "ENOSYS"), ("EOPNOTSUPP", "ENOLCK"), ("ENOSYS", "EOPNOTSUPP")]
)
def test_leases_and_locks_work(tmp_path, link_error, flock_error):
    code = """
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from megamorph import Study
from megamorph._utils.locking import lock_file

store = Study("study").store
with lock_file(Path("lock")), ThreadPoolExecutor(8) as pool:
    for path in map(str, range(50)):
        created = list(pool.map(lambda index: store.create_object(path, bytes([index]) * 1000), range(8)))
        assert created.count(True) == 1
        assert store.read_object(path) == bytes([created.index(True)]) * 1000
assert len(os.listdir("study")) == 50
"""
    run_without_links_or_flock(code, tmp_path, link_error=link_error, flock_error=flock_error)


@pytest.mark.slow
def test_all_stages_run_on_worker_processes(tmp_path):
    simulate_cohort(2, voxel_mm=6).write(tmp_path)
    code = "import megamorph; megamorph.Study('study', workers=1).run('participants.tsv', voxel=8, widths=[40])"
    process = run_without_links_or_flock(code, tmp_path)
    assert "Traceback" not in process.stderr
    assert [scan["state"] for scan in Study(tmp_path / "study").status()["scans"]] == ["done", "done"]
