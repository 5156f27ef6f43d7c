"""A temporary PgBouncer on loopback, with default settings apart from its addresses, users and pool mode."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from tests.support.polling import wait_until
from tests.support.ports import is_listening, reserve_port

CONFIG_TEMPLATE = """\
[databases]
* = host=127.0.0.1 port={postgres_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {auth_file}
pool_mode = {pool_mode}
"""
USERS = ("reach", "tool_user")


class PgBouncer:
    def __init__(
        self, directory: Path, postgres_port: int, pool_mode: str, process_options: dict[str, Any], **settings: object
    ) -> None:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        assert program, "pgbouncer is not installed"
        self.port = reserve_port()
        auth_file, config_file = directory / f"pgbouncer-{self.port}.users", directory / f"pgbouncer-{self.port}.ini"
        auth_file.write_text("".join(f'"{user}" ""\n' for user in USERS))
        config = CONFIG_TEMPLATE.format(
            postgres_port=postgres_port, port=self.port, auth_file=auth_file, pool_mode=pool_mode
        )
        config_file.write_text(config + "".join(f"{name} = {value}\n" for name, value in settings.items()))
        self.process = subprocess.Popen([program, config_file], **process_options)
        wait_until(lambda: is_listening(self.port))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
