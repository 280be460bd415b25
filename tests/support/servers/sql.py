import glob
import itertools
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pymysql

from tests.support.servers.base import Server, Unprivileged, missing, program

PASSWORD = "hunter2"
_numbers = itertools.count()


class Postgres(Unprivileged):
    def command(self):
        folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        postgres = program("postgres", "postgresql", folders).resolve()
        data = self.folder / "data"
        if not data.exists():
            initdb = [postgres.with_name("initdb"), "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]
            subprocess.run([*initdb, "--no-locale"], check=True, capture_output=True, cwd="/", **self.popen_options())
        return [postgres, "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", self.folder]

    def connect(self, database="postgres"):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", dbname=database, autocommit=True)

    def answers(self):
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    @contextmanager
    def writes_stalled(self):
        """As when a synchronous standby is away."""
        with self.connect() as admin:
            try:
                admin.execute("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
                admin.execute("SELECT pg_reload_conf()")
                yield
            finally:
                admin.execute("ALTER SYSTEM RESET synchronous_standby_names")
                admin.execute("SELECT pg_reload_conf()")

    def new_database(self):
        name = f"test{next(_numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    def new_store(self):
        url = f"postgresql+psycopg://postgres:{PASSWORD}@127.0.0.1:{self.port}/{self.new_database()}"
        return {"ckpt_store_url": url}

    def stop(self):
        # Its backends leave the process group. SIGQUIT has the server end them, as in a crash.
        if self.process and self.process.status == "running":
            self.process.kill("SIGQUIT")
            self.process.wait()


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def command(self):
        backup = [self._primary.command()[0].with_name("pg_basebackup"), "-D", self.folder / "data", "-R", "-N"]
        source = ["-h", "127.0.0.1", "-p", str(self._primary.port), "-U", "postgres", "-c", "fast"]
        subprocess.run([*backup, *source], check=True, capture_output=True, cwd="/", **self.popen_options())
        return super().command()


class PgBouncer(Unprivileged):
    """In transaction mode, handing each transaction to another of a few server connections."""

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def command(self):
        (self.folder / "users").write_text('"postgres" ""\n"app" ""\n')
        (self.folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 4\nserver_round_robin = 1\nserver_idle_timeout = 5\n"
        )
        return [program("pgbouncer", "pgbouncer"), "ini"]

    def new_store(self, driver="psycopg"):
        url = f"postgresql+{driver}://postgres@127.0.0.1:{self.port}/{self.postgres.new_database()}"
        return {"ckpt_store_url": url, "ckpt_store_options": {"schema": "Long work"}}


class MariaDb(Server):
    scheme = "mariadb+pymysql"

    def programs(self):
        install = [program("mariadb-install-db", "mariadb-server"), "--no-defaults"]
        return program("mariadbd", "mariadb-server"), [*install, "--auth-root-authentication-method=normal"], []

    def command(self):
        server, install, options = self.programs()
        data = self.folder / "data"
        # A server that starts deletes the temporary tables in its tmpdir, even those of another.
        common = [f"--datadir={data}", f"--tmpdir={self.folder}", *(["--user=root"] if os.geteuid() == 0 else [])]
        if not data.exists():
            subprocess.run([*install, *common], check=True, capture_output=True)
        return [
            *(server, "--no-defaults", *common, *options),
            *("--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"),
            # The least helpful settings that are still met with.
            *("--max-allowed-packet=4M", "--character-set-server=latin1", "--default-storage-engine=MyISAM"),
            *("--sql-mode=", "--default-time-zone=+05:00"),
        ]

    def connect(self):
        return pymysql.connect(unix_socket=f"{self.folder}/socket", user="root", autocommit=True)

    def answers(self):
        try:
            self.connect().close()
        except pymysql.OperationalError:
            return False
        return True

    @contextmanager
    def writes_stalled(self):
        """As during a backup."""
        with self.connect() as admin, admin.cursor() as cursor:
            cursor.execute("FLUSH TABLES WITH READ LOCK")
            yield

    def new_store(self, name=None):
        name = name or f"test{next(_numbers)}"
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE {name}")
            cursor.execute(f"CREATE USER {name}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'")
            cursor.execute(f"GRANT ALL ON {name}.* TO {name}@'127.0.0.1'")
        # Without TLS, so that the tests' proxy can read the traffic.
        url = f"{self.scheme}://{name}:{PASSWORD}@127.0.0.1:{self.port}/{name}"
        return {"ckpt_store_url": url, "ckpt_store_options": {"connect_args": {"ssl_disabled": True}}}


class MySql(MariaDb):
    scheme = "mysql"

    def programs(self):
        # Debian has only MariaDB, whose server also answers to this name.
        server = Path(__file__).parents[3] / ".tools/mysql/bin/mysqld"
        if not server.exists():
            missing("MySQL is not installed: micromamba create -y -p .tools/mysql -c conda-forge mysql-server")
        return server, [server, "--no-defaults", "--initialize-insecure"], ["--mysqlx=OFF", "--skip-log-bin"]
