"""Passes TCP connections on to a Unix socket: `python -m nra_flows.serving.relay HOST PORT SOCKET`.

Compose's store is reached only through this. SeaweedFS cannot listen for S3 on a network without also listening there
for gRPC, which lets anyone add a login.
"""

import asyncio
import sys
from contextlib import closing, suppress
from functools import partial

_BUFFER_BYTES = 1 << 20


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy one direction of a connection until it ends, and pass the end on."""
    while data := await reader.read(_BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


async def _relay(path: str, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    """Connect one TCP client to the Unix socket at `path`, and copy both directions until they end."""
    # When either side fails, both connections are closed, and the client tries again.
    with closing(to_client), suppress(OSError, ExceptionGroup):
        from_server, to_server = await asyncio.open_unix_connection(path, limit=_BUFFER_BYTES)
        with closing(to_server):
            async with asyncio.TaskGroup() as directions:
                directions.create_task(_copy(from_client, to_server))
                directions.create_task(_copy(from_server, to_client))


async def serve(host: str, port: str, path: str) -> None:
    """Listen on the host and port for ever, and relay each connection to the Unix socket at `path`."""
    server = await asyncio.start_server(partial(_relay, path), host, int(port), limit=_BUFFER_BYTES, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
