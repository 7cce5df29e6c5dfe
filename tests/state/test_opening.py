"""What is checked before a state is used: damage, who may read it, and PostgreSQL's certificate."""

import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
import trustme

from laneway.core.errors import SetupError
from laneway.state.checking import check_state
from laneway.state.database import Database
from laneway.state.restore import restore
from tests.support.postgres import running_postgres
from tests.support.process import run, write_config

SAMPLE = max((Path(__file__).parents[1] / "promises/stored").glob("state-*.db"))


@pytest.fixture
def crashed(tmp_path):
    """A state as a crash leaves it, with a key's revocation only in its log, and a `.backup`."""
    (live := tmp_path / "live").mkdir()
    shutil.copy(SAMPLE, live / "laneway.db")
    with closing(sqlite3.connect(live / "laneway.db", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = wal")
        with closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
            db.backup(copy)
        db.execute("INSERT INTO chunks VALUES ('file', 0, zeroblob(100000))")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        db.execute("UPDATE api_keys SET revoked = 1, ends_at = 1")
        db.execute("INSERT INTO chunks VALUES ('file', 1, zeroblob(100000))")
        return shutil.copytree(live, tmp_path / "state")


DAMAGES = {
    "a backup beside an old log": lambda file: shutil.copy(SAMPLE, file),
    "SQLite's copy beside an old log": lambda file: shutil.copy(file.parents[1] / "copy.db", file),
    "a log alone": Path.unlink,
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:20_000]),
    "overwritten": lambda file: file.write_text("text " * 1000),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_state_is_refused_until_it_is_restored(crashed, damage):
    DAMAGES[damage](crashed / "laneway.db")
    log = (crashed / "laneway.db-wal").read_bytes()
    with pytest.raises(SetupError, match=r"(?s)is damaged.*laneway restore"):
        check_state(str(crashed))
    with pytest.raises(SetupError, match="--force"):
        restore(str(crashed), SAMPLE, force=False)
    restored = restore(str(crashed), SAMPLE, force=True)
    check_state(str(crashed))
    assert (restored.set_aside / "laneway.db-wal").read_bytes() == log
    assert (restored.jobs, restored.carried.is_complete) == (3, False)


def test_the_gateway_does_not_start_on_a_damaged_state(crashed, tmp_path):
    shutil.copy(SAMPLE, crashed / "laneway.db")
    entry = {"name": "only", "adapter": "vllm", "url": "http://127.0.0.1:1"}
    config, _ = write_config(tmp_path, entry, state=str(crashed), workers=2)
    done = run("serve", "--config", config)
    assert (done.returncode, "laneway restore" in done.stderr) == (1, True)


def test_a_crash_is_no_damage_and_its_log_is_read(crashed, tmp_path):
    check_state(str(crashed))
    assert restore(str(tmp_path / "moved"), crashed / "laneway.db", force=False).active_keys == []
    restored = restore(str(crashed), SAMPLE, force=True)
    assert (restored.active_keys, restored.set_aside) == ([], None)
    assert [each.name for each in crashed.iterdir()] == ["laneway.db"]


@pytest.mark.parametrize(
    ("present", "folder_mode"),
    [(None, 0o700), ([], 0o700), (["laneway.db"], 0o700), (["laneway.db", "other"], 0o755)],
)
async def test_the_state_is_private(tmp_path, present, folder_mode):
    folder = tmp_path / "state"
    if present is not None:
        folder.mkdir()
        folder.chmod(0o755)
        for name in present:
            Path(shutil.copy(SAMPLE, folder / name)).chmod(0o644)
    database = Database(str(folder))
    await database.write(lambda db: db.exec_driver_sql("DELETE FROM drains"))
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())}
    await database.close()
    assert (modes.pop("state"), modes.pop("other", 0o644)) == (folder_mode, 0o644)
    assert modes == {f"laneway.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


@pytest.mark.parametrize(
    ("rest", "variables", "mode"),
    [
        ("db.example.test/x", {}, "verify-full"),
        ("10.0.0.5:5432/x", {}, "verify-full"),
        ("[2001:db8::1]/x", {}, "verify-full"),
        ("/x?host=localhost:1&host=db:2", {}, "verify-full"),
        ("/x?host=localhost,db&port=1,2", {}, "verify-full"),
        ("localhost/x?host=db", {}, "verify-full"),
        ("localhost/x?hostaddr=10.0.0.5", {}, "verify-full"),
        ("/x", {"PGHOST": "db"}, "verify-full"),
        ("/x", {"PGSERVICE": "db"}, "verify-full"),
        ("db/x?sslmode=require", {}, "require"),
        ("db/x", {"PGSSLMODE": "disable"}, None),
        ("localhost/x", {"PGHOST": "db"}, None),
        ("127.0.0.1/x", {}, None),
        ("[::1]:5432/x", {}, None),
        ("/x?host=/run/postgresql", {}, None),
        ("/x", {}, None),
    ],
)
def test_postgresql_is_verified_off_loopback(rest, variables, mode, monkeypatch):
    """No connection is made."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Database(f"postgresql://laneway@{rest}").engine.url.query.get("sslmode") == mode


@pytest.mark.services
def test_a_server_that_cannot_be_verified_is_refused(tmp_path, monkeypatch):
    def named(host):
        """`hostaddr` keeps the connection on loopback, and the host is only a name to verify."""
        return url.replace("127.0.0.1", host) + "?hostaddr=127.0.0.1"

    def assert_refused(state):
        with pytest.raises(SetupError, match=r"sslrootcert=.*sslmode=disable"):
            check_state(state)

    def is_encrypted(state):
        check_state(state)
        engine = Database(state).engine
        with engine.connect() as db:
            found = db.exec_driver_sql("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
            answer = found.scalar()
        engine.dispose()
        return answer

    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    with running_postgres() as server:
        url = server.new_database()
        assert_refused(named("db.test"))
        assert not is_encrypted(named("db.test") + "&sslmode=disable")
        server.serve_tls(authority.issue_cert("db.test").private_key_and_cert_chain_pem.bytes())
        assert_refused(named("db.test"))
        assert_refused(named("other.test") + f"&sslrootcert={ca}")
        assert is_encrypted(named("db.test") + f"&sslrootcert={ca}")
        assert is_encrypted(named("other.test") + "&sslmode=require")
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        assert is_encrypted(named("db.test"))
