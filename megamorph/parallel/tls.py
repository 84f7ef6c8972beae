"""A workaround for a bug in Python's ssl module, by which one dead TLS connection closes healthy ones.

With OpenSSL 3.4 or later, a failed system call leaves an entry in the thread's OpenSSL error queue. Python does not
clear it (https://github.com/python/cpython/issues/148594), so the next read that would block, on any connection of that
thread, raises the same BrokenPipeError. A scheduler that loses one worker then drops its other workers and its clients.
"""

import ssl
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def isolate_tls_errors() -> None:
    """Make this process clear OpenSSL's error queue whenever one of Dask's TLS streams closes, as a failed one does."""
    close_stream = SSLIOStream.close
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @wraps(close_stream)
    def close_and_clear_errors(self: SSLIOStream, exc_info: Any = False) -> None:
        # The ssl module has no function that clears the queue, but does clear it when it rejects a cipher list.
        with suppress(ssl.SSLError):
            context.set_ciphers("no-such-cipher")
        close_stream(self, exc_info)

    SSLIOStream.close = close_and_clear_errors  # type: ignore[method-assign, assignment]
