import gzip
import hashlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import confssl
from confssl.config.built_in import load_built_in_datasets
from confssl.config.loader import load_matrix
from confssl.studies.planning import plan_run
from tests.helpers import format_swf_line

TRACE = gzip.compress("\n".join(format_swf_line(job_id=n) for n in range(500)).encode())
RESPONSES = {
    "good": (200, TRACE, len(TRACE)),
    "refused": (403, b"no robots", 9),
    "page": (200, b"<html>Please sign in</html>", 27),
    "dropped": (200, TRACE[:200], len(TRACE)),
    "short": (200, TRACE[:200], 200),
    "renamed": (404, b"", 0),
    "selective": (200, TRACE, len(TRACE)),
}
USER_AGENTS, TABLES = [], {}


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, response, path = self.path.split("/", 2)
        USER_AGENTS.append(self.headers["User-Agent"])
        status, body, length = RESPONSES["refused" if response == "selective" and "KTH" in path else response]
        if path in TABLES:
            status, body, length = 200, TABLES[path], len(TABLES[path])
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    USER_AGENTS.clear()
    TABLES.clear()


def test_download_is_found_by_run_and_not_repeated(mirror, cli, tmp_path):
    cli("fetch", "ricc", "--mirror", f"{mirror}/good")
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["RICC-2010-2.swf.gz"]
    assert confssl.fetch("ricc", tmp_path / "data", f"{mirror}/refused").read_bytes() == TRACE
    assert "Found at" in cli("datasets").stdout


@pytest.mark.parametrize("name", ["ricc", "bitbrains"])
@pytest.mark.parametrize("response", ["refused", "page", "dropped", "short"])
def test_bad_response_leaves_no_file_and_gives_hint(mirror, tmp_path, name, response):
    with pytest.raises(confssl.RunError, match="With a browser, get it from https://"):
        confssl.fetch(name, tmp_path, f"{mirror}/{response}")
    assert not list(tmp_path.iterdir())


def test_mirror_may_use_alternative_file_name(mirror, tmp_path):
    TABLES["KTH-SP2.log.swf.gz"] = TRACE
    assert confssl.fetch("kth", tmp_path, f"{mirror}/renamed") == tmp_path / "KTH-SP2.log.swf.gz"
    with pytest.raises(confssl.RunError, match=r"RICC-2010-2\.swf\.gz was not fetched: 404"):
        confssl.fetch("ricc", tmp_path, f"{mirror}/renamed")


def test_unfetchable_dataset_is_explained(mirror, cli):
    assert "aws s3 sync" in cli("fetch", "supercloud", "--mirror", mirror, status=2).stderr
    assert "Did you mean 'ricc'" in cli("fetch", "rcc", "--mirror", mirror, status=2).stderr


def test_failed_download_does_not_stop_others(mirror, cli, tmp_path):
    process = cli("fetch", "kth", "llvm", "atlas", "--mirror", f"{mirror}/selective", status=1)
    assert "2 of 3" in process.stderr
    assert [line.split(":")[0] for line in process.stderr.splitlines()[1:]] == ["kth", "llvm"]
    assert "403" in process.stderr
    assert "sha256" in process.stderr
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["LLNL-Atlas-2006-2.1-cln.swf.gz"]
    assert [f"confssl/{confssl.__version__}"] * 3 == USER_AGENTS


def test_matrix_fetches_published_datasets(mirror, tmp_path):
    with pytest.raises(confssl.RunError, match=r"(?s)3 of 6.*\nes: .*\nbitbrains: .*\nsupercloud: "):
        confssl.fetch("paper", tmp_path, f"{mirror}/good")
    assert len(list(tmp_path.glob("*.swf.gz"))) == 3


def test_changed_table_is_neither_run_nor_overwritten(mirror, tmp_path, monkeypatch):
    TABLES["suite/LLVM.csv"] = table = b"gvn,PERF-\n0,1\n"
    config = load_built_in_datasets()["llvm"].model_copy(update={"sha256": hashlib.sha256(table).hexdigest()})
    monkeypatch.setitem(load_built_in_datasets(), "llvm", config)
    file = confssl.fetch("llvm", tmp_path, f"{mirror}/good")
    assert list(plan_run(load_matrix("suite", tmp_path)).sources) == ["llvm"]
    file.write_bytes(table[:-2])
    with pytest.raises(confssl.InputError, match=r"llvm: .*does not have the sha256"):
        plan_run(load_matrix("suite", tmp_path))
    with pytest.raises(confssl.RunError, match="Remove it"):
        confssl.fetch("llvm", tmp_path, f"{mirror}/good")
    assert file.read_bytes() == table[:-2]


def test_fetched_suite_is_complete_and_runnable(mirror, shared, tmp_path):
    TABLES.update({f"suite/{path.name}": path.read_bytes() for path in (shared / "data/suite").glob("*.csv")})
    assert confssl.fetch("suite", tmp_path, f"{mirror}/good") == tmp_path
    for directory in (tmp_path, shared / "data"):
        sources = plan_run(load_matrix("suite", directory, repeats=1)).sources.values()
        roles = [source.dataset_config.role for source in sources]
        assert [roles.count(role) for role in ("development", "evaluation", None)] == [10, 10, 5]
        assert not any({"role", "sha256"} & source.settings.keys() for source in sources)


def test_file_url_is_rejected_as_mirror(tmp_path):
    with pytest.raises(confssl.InputError, match="pass it as --data"):
        confssl.fetch("ricc", tmp_path, mirror=tmp_path.as_uri())


def test_datasets_command_lists_sources(cli):
    listing = cli("datasets").stdout
    assert "confssl fetch NAME" in listing
    assert "ricc" in listing
    assert "kkant.net" in listing
