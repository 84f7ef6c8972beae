"""Fixtures for the io tests: a read-only S3 server on loopback, DICOM series, and file permissions."""

import hashlib
import os
import tempfile
import threading
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from megamorph.geometry import Grid, Volume

NOBODY_UID = 65534


class BucketServer(ThreadingHTTPServer):
    """An S3 endpoint that serves the files in `root` as the bucket `url`.

    Keys that match the glob `denied_keys` get `denial_status`, and so do listings if `allows_listing` is False.
    """

    url = "s3://bucket"
    access_key = "dummy-access-key"
    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), BucketRequestHandler)
        self.root = root
        self.denied_keys = ""
        self.denial_status = 403
        self.allows_listing = True
        self.client_ports = set()


class BucketRequestHandler(BaseHTTPRequestHandler):
    """GetObject, HeadObject and ListObjectsV2, with persistent connections."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, request = self.server, urlsplit(self.path)
        server.client_ports.add(self.client_address[1])
        query = parse_qs(request.query)
        key = unquote(request.path).removeprefix("/bucket").lstrip("/")
        path = server.root / key
        if "list-type" in query and server.allows_listing:
            self.send_content(200, self.format_listing(query.get("prefix", [""])[0]))
        # Like S3, deny a request for a missing key if listing is not allowed.
        elif fnmatchcase(key, server.denied_keys) or not (path.is_file() or server.allows_listing):
            details = f"<Code>AccessDenied</Code><AWSAccessKeyId>{server.access_key}</AWSAccessKeyId>"
            self.send_content(server.denial_status, f"<Error>{details}</Error>".encode())
        elif path.is_file():
            self.send_content(200, path.read_bytes())
        else:
            self.send_content(404, b"<Error><Code>NoSuchKey</Code></Error>")

    def do_HEAD(self):
        self.do_GET()

    def format_listing(self, prefix):
        root = self.server.root
        files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{compute_e_tag(path.read_bytes())}</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key, path in sorted(files.items())
            if key.startswith(prefix)
        )
        return f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    def send_content(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", compute_e_tag(content))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        """Keep requests out of the test output."""


def compute_e_tag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A BucketServer for `tmp_path`, with the AWS environment variables pointing only at it."""
    with BucketServer(tmp_path) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.access_key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        # Clients are cached by environment, and a later test's server may be given the same port.
        monkeypatch.setenv("AWS_SESSION_TOKEN", f"dummy-{tmp_path.name}")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def make_files(tmp_path):
    """A function that creates empty files and text files. Discovery opens no image, so images can be empty."""

    def create_files(*files, **contents):
        for file, text in (dict.fromkeys(files, "") | contents).items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text)
        return tmp_path

    return create_files


@pytest.fixture
def public_directory():
    """A temporary directory that, unlike `tmp_path`, any user can search."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory).resolve()


@pytest.fixture
def deny_access():
    """A context manager that removes all permissions from a path. Root ignores them, so it changes user too."""

    @contextmanager
    def deny_path(path):
        mode, user_id = path.stat().st_mode, os.geteuid()
        path.chmod(0)
        os.seteuid(user_id or NOBODY_UID)
        try:
            yield
        finally:
            os.seteuid(user_id)
            path.chmod(mode)

    return deny_path


@pytest.fixture(scope="session")
def noise_volume():
    """Random uint16 values on a small grid with the extent of a head."""
    grid = Grid.from_center((12, 14, 10), (12, 13, 14), (2, -10, 5))
    return Volume(np.random.default_rng(0).integers(1, 1000, grid.shape).astype(np.uint16), grid)


@pytest.fixture
def write_series(noise_volume):
    """A function that writes `noise_volume`, or other `values`, as a DICOM series."""
    grid = noise_volume.grid

    def write_slices(directory, number, description, patient="P7", date="20200131", values=noise_volume.values, **tags):
        """Write axial slices as a scanner does: in LPS, from right to left and from front to back."""
        directory.mkdir(parents=True, exist_ok=True)
        series_uid = generate_uid()
        study_uid = generate_uid(entropy_srcs=[patient, date, str(values.sum() == noise_volume.values.sum())])
        for index in range(values.shape[2]):
            dataset = Dataset()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            corner = (grid.affine @ [grid.shape[0] - 1, grid.shape[1] - 1, index, 1])[:3] * [-1, -1, 1]
            dataset.update(
                {"PatientID": patient, "StudyDate": date, "StudyTime": "1200", "StudyInstanceUID": study_uid}
                | {"SOPClassUID": MRImageStorage, "SeriesInstanceUID": series_uid}
                | {"Modality": "MR", "MRAcquisitionType": "3D"}
                | {"SeriesNumber": number, "SeriesDescription": description, "InstanceNumber": index + 1}
                | {"ImageType": ["ORIGINAL", "PRIMARY", "M"], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
                | {"ImagePositionPatient": corner.tolist(), "PixelSpacing": [13, 12], "SliceThickness": 14}
                | tags
            )
            dataset.set_pixel_data(np.ascontiguousarray(values[::-1, ::-1, index].T), "MONOCHROME2", 16)
            dataset.save_as(directory / f"IM{number}_{index}", enforce_file_format=True)
        return directory

    return write_slices
