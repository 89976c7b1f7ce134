import json
import threading
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.datasets import DATASETS, download

pytestmark = pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
EN_RU_SYSTEMS = [
    "reference",
    "NeMo_run1",
    "NeMo_run2",
    "TMT_run1",
    "Transperfect_run1",
    "Transperfect_run2",
]


class MirrorServer(ThreadingHTTPServer):
    truncated_name, busy_count = "nothing", 0
    requests: list[str]


class MirrorHandler(SimpleHTTPRequestHandler):
    server: MirrorServer

    def log_message(self, *_):
        self.server.requests.append(self.path)

    def do_GET(self):
        if not self.server.busy_count:
            return super().do_GET()
        self.server.busy_count -= 1
        self.send_response(429)
        self.send_header("Retry-After", "86400")
        self.end_headers()
        return None

    def copyfile(self, source, output):
        content = source.read()
        output.write(
            content[: len(content) // 2] if self.server.truncated_name in self.path else content
        )


@pytest.fixture
def server_factory(tmp_path, monkeypatch):
    servers = []

    def start_server(directory):
        server = MirrorServer(("127.0.0.1", 0), partial(MirrorHandler, directory=directory))
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NODEELE_DATASETS_URL", f"http://127.0.0.1:{server.server_port}/")
        servers.append(server)
        return server

    monkeypatch.setenv("NODEELE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Return a directory with a synthetic copy of one language pair of Bio-MQM."""

    def make_row(number, source, target, *terms):
        error = {"error_category": "Accuracy", "error_subcategory": "Addition", "severity": "Major"}
        errors = [error | {"term": term} for term in terms]
        ids = {"DOC_ID": "doc1", "SEG_ID": str(number), "Annotator_ID": "X"}
        return {"source": source, "target": target, "target_errors": errors, **ids}

    directory = tmp_path / "mirror" / DATASETS["bio-mqm"].location
    (directory := directory / "data/v2/target/main_phase/round_two/en2ru").mkdir(parents=True)
    for name in EN_RU_SYSTEMS:
        rows = [
            make_row(1, "One", name),
            make_row(2, "Two", "два", "два"),
            make_row(3, "Three", "три"),
        ]
        if name == "TMT_run1":
            rows = [
                make_row(1, "One", name, "absent"),
                make_row(2, "Other", "x"),
                make_row(3, "One", name),
            ]
        (path := directory / f"{name}.json").write_text(json.dumps(rows))
        key = f"bio-mqm/data/v2/target/main_phase/round_two/en2ru/{path.name}"
        monkeypatch.setitem(download._load_checksums(), key, sha256(path.read_bytes()).hexdigest())
    return tmp_path / "mirror"


def list_cached_files(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*") if path.is_file())


def test_list_command_prints_licence_and_citation(run_cli):
    status, stdout, _ = run_cli("datasets", "list")
    assert (status, stdout.count("Licence: "), stdout.count("Cite: ")) == (0, 4, 4)
    assert set(DATASETS) < set(stdout.splitlines())


def test_get_command_converts_prints_attribution_and_reuses_cache_offline(
    run_cli, server_factory, mirror, tmp_path
):
    server = server_factory(mirror)
    status, stdout, stderr = run_cli(
        "datasets", "get", "bio-mqm", "-l", "en-ru", "-o", tmp_path / "t.tsv"
    )
    assert (status, "Apache-2.0" in stdout, "Zouhar" in stdout, stderr.endswith(" 3.\n")) == (
        0,
        True,
        True,
        True,
    )
    table = pd.read_csv(tmp_path / "t.tsv", sep="\t")
    assert table["human_score"].tolist() == [0, -5, 0] * 4
    assert all(DATASETS["bio-mqm"].location in path for path in server.requests)
    server.shutdown()
    server.server_close()
    assert (
        nodeele.get_dataset("bio-mqm.en-ru")["translation"].tolist()
        == table["translation"].tolist()
    )


def test_connection_failure_prints_one_line_error(run_cli, server_factory, mirror, tmp_path):
    server = server_factory(mirror)
    server.shutdown()
    server.server_close()
    status, _, stderr = run_cli("datasets", "get", "ted-mqm", "-o", tmp_path / "t.tsv")
    assert (status, "offline" in stderr, stderr.count("\n")) == (2, True, 1)
    assert (list_cached_files(tmp_path), (tmp_path / "t.tsv").exists()) == ([], False)


def test_interrupted_download_caches_only_complete_files_and_resumes(
    server_factory, mirror, tmp_path
):
    server = server_factory(mirror)
    server.truncated_name = "NeMo_run2"
    with pytest.raises(InputError, match="was interrupted"):
        nodeele.get_dataset("bio-mqm.en-ru")
    assert list_cached_files(tmp_path) == ["NeMo_run1.json", "reference.json"]
    server.truncated_name, server.requests = "nothing", []
    assert (len(nodeele.get_dataset("bio-mqm.en-ru")), len(server.requests)) == (12, 4)


def test_keyboard_interrupt_leaves_no_partial_file(
    run_cli, server_factory, mirror, tmp_path, monkeypatch
):
    def interrupt_download(*_, **__):
        yield b"[{"
        raise KeyboardInterrupt

    server_factory(mirror)
    monkeypatch.setattr("requests.Response.iter_content", interrupt_download)
    assert run_cli("datasets", "get", "bio-mqm.en-ru", "-o", tmp_path / "t.tsv")[0] == 130
    assert list_cached_files(tmp_path) == []


def test_checksum_mismatch_is_rejected_and_not_cached(server_factory, mirror, tmp_path):
    path = mirror / DATASETS["ted-mqm"].location / "ted/ende/mqm_ted_ende.tsv"
    path.parent.mkdir(parents=True)
    path.write_text("<html>Please log in</html>")
    server_factory(mirror)
    with pytest.raises(InputError, match=r"checksum of .* does not match"):
        nodeele.get_dataset("ted-mqm.en-de")
    assert list_cached_files(tmp_path) == []


@pytest.mark.parametrize("name", DATASETS)
def test_requested_files_match_checksum_list(server_factory, tmp_path, monkeypatch, name):
    checksums = []

    def record_checksum(_url, checksum, file_name, directory, **_):
        checksums.append(checksum)
        return directory / file_name

    server_factory(tmp_path)
    monkeypatch.setattr("pooch.retrieve", record_checksum)
    for pair in DATASETS[name].language_pairs:
        # The converter requests all files, and then fails to read the first.
        with pytest.raises((InputError, FileNotFoundError)):
            nodeele.get_dataset(name, language_pair=pair)
    assert len(set(checksums)) == sum(
        key.startswith(f"{name}/") for key in download._load_checksums()
    )
    assert {len(checksum) for checksum in checksums} == {64}


def test_corrupt_cached_file_is_downloaded_again(server_factory, mirror, tmp_path):
    server_factory(mirror)
    expected = nodeele.get_dataset("bio-mqm.en-ru")
    next((tmp_path / "cache").rglob("reference.json")).write_text("<html>Log in</html>")
    assert nodeele.get_dataset("bio-mqm.en-ru").equals(expected)


def test_status_429_is_retried_after_capped_delay(server_factory, mirror, monkeypatch):
    delays, server = [], server_factory(mirror)
    monkeypatch.setattr("urllib3.util.retry.time.sleep", delays.append)
    server.busy_count = 8
    with pytest.raises(InputError, match="HTTP status 429"):
        nodeele.get_dataset("bio-mqm.en-ru")
    assert len(nodeele.get_dataset("bio-mqm.en-ru")) == 12
    assert delays == [60] * 7


def test_language_pairs_missing_from_mirror_are_reported(server_factory, mirror):
    server_factory(mirror)
    with pytest.warns(nodeele.InputWarning, match="lacks their files: de-en, en-de, "):
        assert set(nodeele.get_dataset("bio-mqm")["lp"]) == {"en-ru"}
    with pytest.raises(InputError, match="HTTP status 404"):
        nodeele.get_dataset("bio-mqm.de-en")


@pytest.mark.parametrize(
    ("name", "message"), [("wmt", "ted-mqm, bio-mqm"), ("mlqe.en-el", "en-de, en-zh")]
)
def test_unknown_dataset_error_lists_valid_names(server_factory, mirror, name, message):
    server_factory(mirror)
    with pytest.raises(InputError, match=message):
        nodeele.get_dataset(name)


@pytest.mark.parametrize(
    "name", ["ted-mqm.en-de", "ted-mqm.zh-en", "bio-mqm.en-fr", "wmt23-mqm.en-de"]
)
def test_published_files_reproduce_scored_tables(
    run_cli, server_factory, data_directory, tmp_path, name
):
    def read_mean_scores(path):
        table = pd.read_csv(path, sep="\t", keep_default_na=False, dtype={"seg_id": str})
        for column in ("source", "reference", "translation"):
            table[column] = (
                table[column]
                .str.normalize("NFC")
                .str.replace("\u200b", " ")
                .str.split()
                .str.join(" ")
            )
        key = ["lp", "genre", "doc_id", "seg_id", "system", "source", "reference", "translation"]
        return table.groupby(key).mean(numeric_only=True)

    server_factory(data_directory / "data" / "published")
    assert run_cli("datasets", "get", name, "-o", tmp_path / "t.tsv.gz")[0] == 0
    actual, expected = map(
        read_mean_scores, (tmp_path / "t.tsv.gz", data_directory / f"data/scored/{name}.tsv.gz")
    )
    # Our copy of Bio-MQM lacks two valid segments.
    actual = actual.drop(index=["doc97:1100", "doc78:1300"], level="seg_id", errors="ignore")
    pd.testing.assert_frame_equal(actual, expected[actual.columns])


def test_mlqe_conversion_preserves_rows_and_log_probabilities(server_factory, data_directory):
    server_factory(data_directory / "data" / "published")
    table = nodeele.get_dataset("mlqe")
    assert set(table.groupby(["lp", "split"]).size()) == {7000, 1000}
    assert (
        table["logprobs"].str.split().str.len() == table["tokens"].str.split(" ").str.len() + 1
    ).all()
    test = table.query("lp == 'et-en' and split == 'test20'")
    mean = test["logprobs"].map(lambda line: pd.Series(line.split(), dtype=float).mean())
    assert mean.corr(test["human_score"]) == pytest.approx(0.486, abs=0.001)
