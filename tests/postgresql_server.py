"""A temporary PostgreSQL server on the loopback interface."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "s3cr3t/p@ss"


def format_address(port, password="s3cr3t%2Fp%40ss"):
    return f"postgresql://ana:{password}@127.0.0.1:{port}/postgres"


@contextmanager
def run_postgresql():
    """Start a server and yield its port. Skip the test if PostgreSQL is not installed."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, capture_output=True)

        authentication = ["-U", "ana", "--pwfile=password", "--auth=scram-sha-256"]
        run_program("initdb", *authentication, "--no-sync", "--no-locale", "-E", "UTF8")
        run_program("pg_ctl", "start", "-w", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k ''")
        try:
            yield port
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")
