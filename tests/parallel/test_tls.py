import asyncio

import pytest
from distributed import Security
from distributed.comm import connect, listen
from distributed.comm.core import CommClosedError

from megamorph.parallel.tls import isolate_tls_errors


async def write_until_error(comm):
    """Write without yielding to the event loop, so that a system call fails before the closure is noticed."""
    while True:
        await comm.write("ping")


def test_dead_tls_connection_does_not_close_healthy_one():
    async def exchange_messages():
        security, server_comms = Security.temporary(), asyncio.Queue()
        async with listen("tls://127.0.0.1:0", server_comms.put, **security.get_listen_args("scheduler")) as listener:
            comms = []
            for _ in range(2):
                client_comm = await connect(listener.contact_address, **security.get_connection_args("client"))
                comms += [client_comm, await server_comms.get()]
            dead_client, dead_server, healthy_client, healthy_server = comms
            try:
                dead_client.abort()
                with pytest.raises(CommClosedError):
                    await write_until_error(dead_server)
                # The read starts first, and so finds no data yet.
                message, _ = await asyncio.gather(healthy_server.read(), healthy_client.write("hello"))
                return message
            finally:
                for comm in comms:
                    comm.abort()

    isolate_tls_errors()
    assert asyncio.run(exchange_messages()) == "hello"
