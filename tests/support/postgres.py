"""A PostgreSQL server of a test's own, on loopback."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.rig import free_port

_numbers = itertools.count()


class Postgres:
    def __init__(self, folder):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(debian[-1] if debian else shutil.which("initdb")).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder, self._port, self._databases = folder, free_port(), []
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--username=laneway", "--auth=trust", "--no-sync", "--encoding=UTF8")

    def start(self):
        # With fsync, recovery first syncs every test's database, which can take minutes.
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--log", f"{self._folder}/log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def serve_tls(self, key_and_certificate):
        """Restarts the server with TLS."""
        self.crash()
        (pem := Path(self._folder, "server.pem")).write_bytes(key_and_certificate)
        pem.chmod(0o600)
        if self._user:
            shutil.chown(pem, self._user)
        settings = f"ssl = on\nssl_cert_file = '{pem}'\nssl_key_file = '{pem}'\n"
        Path(self._folder, "data/postgresql.auto.conf").write_text(settings)
        self.start()

    def new_database(self):
        """Only the last few are kept, since removing hundreds at the end takes over a minute."""
        server, name = f"postgresql://laneway@127.0.0.1:{self._port}", f"test_{next(_numbers)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
            self._databases.append(name)
            if len(self._databases) > 10:
                connection.execute(f"DROP DATABASE {self._databases.pop(0)} WITH (FORCE)")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.crash()
