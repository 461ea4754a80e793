"""A Prefect server on a socket that it inherits. It ends when its parent does, however that ends."""

import asyncio
import os
import shutil
import socket
import sys
import threading

from nra_flows.runtime.loading import quick_loading

with quick_loading():
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable


async def _create_tables() -> None:
    """Create Prefect's tables and unique indexes directly in an empty database.

    A database that lasts for one command needs no history of migrations, which takes seconds to replay.
    """
    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        # `create_all` would fail on an index that Prefect's models declare twice.
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table))
            for index in table.indexes:
                if index.unique:
                    await connection.execute(CreateIndex(index))


async def _serve(listener: socket.socket, temporary: bool) -> None:
    """Run Prefect's API on `listener` until the parent closes this process's standard input, or dies."""
    if temporary:
        await _create_tables()
    app = create_app(ephemeral=temporary, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))

    def end_with_parent() -> None:
        os.read(0, 1)
        server.should_exit = True

    threading.Thread(target=end_with_parent, daemon=True).start()
    await server.serve([listener])
    if not server.started:
        sys.exit(1)


def main(descriptor: str, scratch: str = "") -> None:
    """Serve on the socket with this file descriptor. A `scratch` folder makes the server temporary, and is removed."""
    try:
        asyncio.run(_serve(socket.socket(fileno=int(descriptor)), temporary=bool(scratch)))
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
