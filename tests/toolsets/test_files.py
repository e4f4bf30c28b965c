import os
import shutil
import sqlite3
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpdesk import outcomes, results
from media import pdf, png

from goppi import SetupError, ToolError
from goppi.testing import call
from goppi.toolsets import Files
from goppi.toolsets.folder import HIDDEN, hidden_paths

PNG = png()


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def files(root):
    return Files(root, write=True)


def put(root, name, data="SECRET"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root / name


def test_an_agent_reads_text_images_and_pdfs_and_cannot_write(scripted, root):
    put(root, "a.txt", "하나\n둘\n셋\n")
    put(root, "b.PNG", PNG)
    put(root, "c.pdf", pdf())
    reads = [call("read_file", path=path) for path in ("a.txt", "b.PNG", "c.pdf")]
    agent, model = scripted([[*reads, call("write_file", path="d", content="x")], "Done"], tools=[Files(root)])
    assert outcomes(agent.run("Go")) == ["ok", "ok", "ok", "invalid"]
    assert results(model.requests[1])[0] == "1\t하나\n2\t둘\n3\t셋"
    assert [result["content"][0]["type"] for result in model.requests[1].results[1:3]] == ["image", "document"]
    assert {tool.effect for tool in Files(root)} == {"read"}


def test_line_ranges(files, root):
    put(root, "a", "1\n2\n3")
    assert (files.read_file("a", 2, 2), files.read_file("a", 3, 99)) == ("2\t2", "3\t3")
    with pytest.raises(ToolError, match="the last line is 3"):
        files.read_file("a", 4)


def test_a_long_file_says_where_to_go_on(files, root):
    put(root, "log", ("x" * 999 + "\n") * 1500)
    *rows, note = files.read_file("log").split("\n")
    assert f"start_line={len(rows) + 1}." in note
    assert len(rows) + len(files.read_file("log", len(rows) + 1).split("\n")) == 1500
    put(root, "one", "x" * 3_000_000 + "\nnext")
    assert "Line 1 is cut" in files.read_file("one")
    assert files.read_file("one", 2) == "2\tnext"


def test_what_is_not_text_is_a_clear_error(files, root):
    put(root, "old", "한글".encode("cp949"))
    put(root, "binary", b"a\0b")
    put(root, "fake.png", "text")
    os.mkfifo(root / "pipe")
    causes = {"old": "not UTF-8", "binary": "not UTF-8", "pipe": "not a plain file", ".": "is a folder"}
    for path, cause in (causes | {"fake.png": "must be PNG", "none": "No such file", "a\0": "control"}).items():
        with pytest.raises(ToolError, match=cause) as caught:
            files.read_file(path)
        assert str(root) not in str(caught.value)
    with pytest.raises(SetupError, match="not a folder"):
        Files(root / "none")


def assert_unreachable(files, path):
    for action in (
        files.read_file,
        files.list_files,
        lambda path: files.grep_files("S", path),
        lambda path: files.glob_files("*", path),
        lambda path: files.write_file(path, "x"),
        lambda path: files.edit_file(path, "S", "x"),
    ):
        with pytest.raises(ToolError, match=r"outside the folder|is hidden"):
            action(path)


def test_no_path_or_link_leads_outside(files, root, tmp_path):
    secret = put(tmp_path, "project-other/secret")
    for name, target in {"file": secret, "dir": secret.parent, "dangling": tmp_path / "new", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    (root / "through").symlink_to("loop/../file")
    for path in ("../project-other/secret", str(secret), "file", "dir/secret", "dir/new", "dangling", "through", ".."):
        assert_unreachable(files, path)
    assert (files.grep_files("SECRET"), files.list_files()) == ("No matches.", "The folder is empty.")


def test_links_and_absolute_paths_work_inside(files, root):
    target = put(root, "docs/a", "one")
    (root / "alias").symlink_to("docs/a")
    (root / "docs/up").symlink_to("..")
    files.edit_file("alias", "one", "two")
    assert (root / "alias").is_symlink()
    assert files.read_file(str(target)) == "1\ttwo"
    assert files.grep_files("two") == "alias:1:two\ndocs/a:1:two"


def test_secrets_are_hidden_from_every_tool(files, root):
    names = [".env", ".ENV.local", "app/prod.env", "tls/server.key", "id_ed25519", ".aws/config", ".goppi/runs.db"]
    for name in [*names, ".git/config"]:
        put(root, name)
    (root / "innocent").symlink_to(".env")
    for name in [*names, ".git/config", ".git/hooks/pre-commit", "innocent", "app/../.env", ".env.absent"]:
        assert_unreachable(files, name)
    assert (files.grep_files("SECRET"), files.glob_files("*")) == ("No matches.", "No files.")
    assert files.list_files() == "app/\ntls/"
    listed = {str(path.relative_to(root)) for path in hidden_paths(root)}
    assert listed == {*names[:5], ".aws", ".goppi"}


SECRETS = """
    secrets.yaml .streamlit/secrets.toml client_secret_1.apps.googleusercontent.com.json token.json terraform.tfvars
    kubeconfig temporal.toml prod.auto.tfvars.json k8s/db-secret.yml secrets.prod.yaml Secrets.JSON secrets.yaml.bak
    server.key~ gmail_token.json serviceAccountKey.json admin.kubeconfig .bash_history secrets/db_password credentials
    example.com.key example.pem id_rsa_sample .env.example.local example-prod.env .aws/config.example
"""
ORDINARY = """
    .env.example .env.sample .env.local.template example.env secrets.example.yaml terraform.tfvars.example secrets.py
    tokenizer.json tokens.json special_tokens_map.json token.py secretary.json kubeconfig.go docs/secrets.md main.tf
    app/secrets/__init__.py app/credentials/store.ts pyproject.toml
"""


def test_the_usual_secret_files_are_hidden_but_not_templates_or_source(files, root):
    for name in [*SECRETS.split(), *ORDINARY.split()]:
        put(root, name)
    assert set(files.glob_files("*").split()) == set(ORDINARY.split())
    for name in SECRETS.split():
        assert_unreachable(files, name)
    assert len(hidden_paths(root)) == len(SECRETS.split())


def test_a_user_s_own_pattern_hides_templates_too(root):
    for name in (".env.example", "payroll.sample", "secrets.yaml.example"):
        put(root, name)
    assert Files(root, hidden=["payroll*", *HIDDEN, ".*"]).glob_files("*") == "secrets.yaml.example"


def test_grep_searches_what_it_can_of_any_file_and_names_the_rest(files, root):
    put(root, "old.txt", "환불 refund\n".encode("cp949"))
    put(root, "crash.log", "a\0\n환불 refund\0\n")
    put(root, "late.log", b"x\n" * 100_000 + b"\xff")
    put(root, "wide.txt", "환불 refund".encode("utf-16"))
    put(root, "logo.png", PNG)
    put(root, "clean.txt", "a real \ufffd")
    notes = [
        "[Not plain UTF-8 text, so matches may have been missed in: crash.log, late.log, old.txt]",
        "[Not searched, being unreadable or not UTF-8 text: wide.txt]",
    ]
    assert files.grep_files("환불").split("\n") == ["crash.log:2:환불 refund\ufffd", *notes]
    assert files.grep_files("refund").split("\n")[1].startswith("old.txt:1:")
    assert "Not searched" in files.grep_files("refund", "logo.png")


def test_an_edit_changes_line_endings_when_asked_and_never_claims_a_change_that_it_did_not_make(files, root):
    path = put(root, "a", "x\r\ny\r\n")
    assert files.write_file("a", "x\ny\n").startswith("Nothing was changed")
    with pytest.raises(ToolError, match="Nothing was changed"):
        files.edit_file("a", "x\ny", "x\ny")
    files.edit_file("a", "\r\n", "\n", replace_all=True)
    assert path.read_bytes() == b"x\ny\n"
    with pytest.raises(ToolError, match="Nothing was changed"):
        files.edit_file("a", "\r\n", "\n", replace_all=True)
    files.edit_file("a", "x\ny\n", "x\r\ny\r\n")
    assert path.read_bytes() == b"x\r\ny\r\n"


@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("Screenshot 9.41\u202fAM.txt", "Screenshot 9.41 AM.txt"),
        ("a b", "a\u00a0b"),
        ("Capture d\u2019e\u0301cran", "Capture d'écran"),
        (unicodedata.normalize("NFD", "내\u3000자료/회의") + "록", "내 자료/회의록"),
    ],
)
def test_a_name_is_found_as_a_model_types_it(files, root, saved, typed):
    path = put(root, saved, "one")
    files.edit_file(typed, "one", "two")
    assert (files.read_file(typed), path.read_text()) == ("1\ttwo", "two")
    assert files.glob_files(typed) == unicodedata.normalize("NFC", saved)


def test_names_that_look_alike_are_never_guessed_between(files, root):
    put(root, "a\u00a0b", "one")
    put(root, "a\u202fb", "two")
    with pytest.raises(ToolError, match=r"any of 'a\\xa0b', 'a\\u202fb'"):
        files.read_file("a b")
    assert files.read_file("a\u202fb") == "1\ttwo"
    assert_unreachable(Files(root, write=True, hidden=["a b"]), "a b")


def test_the_hidden_names_can_be_changed(root):
    put(root, ".env.test", "A=")
    put(root, "급여.csv")
    assert Files(root, hidden=[".env"]).read_file(".env.test") == "1\tA="
    assert Files(root, hidden=[*HIDDEN, "급여*"]).glob_files("*") == "No files."


def test_a_store_is_hidden_whatever_it_is_called(scripted, files, root, monkeypatch):
    agent, model = scripted([call("list_files"), "Done"], tools=[files], store=root / "journal")
    agent.run("SECRET")
    assert results(model.requests[1]) == ["The folder is empty."]
    with closing(sqlite3.connect(root / "journal")) as store, closing(sqlite3.connect(root / "copy.db")) as copy:
        store.backup(copy)
    monkeypatch.setenv("GOPPI_STORE", "project/named")
    shutil.copy(root / "copy.db", root / "named")
    names = ["copy.db", "journal", "journal-holders", "journal-shm", "journal-wal", "named"]
    assert [path.name for path in hidden_paths(root)] == names
    for name in names:
        assert_unreachable(files, name)


def test_looking_at_a_database_keeps_this_process_s_lock_on_it(files, root):
    with closing(sqlite3.connect(root / "app.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE t (a)")
        db.execute("BEGIN IMMEDIATE")
        assert "app.db" in files.grep_files("CREATE")
        with pytest.raises(ToolError, match="database"):
            files.read_file("app.db")
        code = "import sqlite3; sqlite3.connect('project/app.db', timeout=0).execute('BEGIN IMMEDIATE')"
        assert b"locked" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.py", "a.py src/b.py src/deep/c.py"),
        ("./*.py", "a.py"),
        ("src/*.py", "src/b.py"),
        ("src/**/*.{py,ts}", "src/b.py src/deep/c.py src/deep/d.ts"),
        ("src/deep/**", "src/deep/c.py src/deep/d.ts"),
        ("node_modules/**/*.py", "node_modules/e.py"),
        ("*a" * 30 + "b", "No files."),
    ],
)
def test_globs(files, root, pattern, found):
    for name in ("a.py", "src/b.py", "src/deep/c.py", "src/deep/d.ts", "node_modules/e.py", "a" * 200):
        put(root, name)
    assert files.glob_files(pattern).replace("\n", " ") == found


def test_grep_filters_and_shows_the_match_in_a_long_line(files, root):
    put(root, "a.py", "x\nRefund()\n")
    put(root, "b.js", "y" * 9000 + "refund" + "y" * 9000)
    assert files.grep_files("^refund", glob="*.py", ignore_case=True) == "a.py:2:Refund()"
    assert files.grep_files("refund", "b.js") == f"b.js:1:…{'y' * 100}refund{'y' * 194}…"
    with pytest.raises(ToolError, match="not a valid regular expression"):
        files.grep_files("(")
    with pytest.raises(ToolError, match="No such file"):
        files.grep_files("x", "typo")


def test_a_catastrophic_pattern_is_stopped(files, root, monkeypatch):
    monkeypatch.setattr("goppi.toolsets.files.SEARCH_SECONDS", 0.5)
    put(root, "a", "a" * 100 + "!")
    assert files.grep_files("(a+)+$").startswith("[Out of time")
    monkeypatch.setattr("goppi.toolsets.files.SEARCH_SECONDS", 0)
    assert files.glob_files("*").startswith("[Out of time")


def test_output_is_bounded_and_says_so(files, root):
    for number in range(600):
        put(root, str(number), "x")
    for output, most in ((files.list_files(), 500), (files.glob_files("*"), 500), (files.grep_files("x"), 200)):
        assert output.split("\n")[most].startswith(f"[Only the first {most}")
        assert output.count("\n") == most


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_a_file_reads_alike_and_keeps_its_form_however_it_was_saved(files, root, bom, ending, form):
    path = put(root, unicodedata.normalize(form, "메모"), unicodedata.normalize(form, f"{bom}환불{ending}b{ending}"))
    path.chmod(0o751)
    assert (files.read_file("메모"), files.grep_files("^환불$")) == ("1\t환불\n2\tb", "메모:1:환불")
    files.edit_file("메모", "환불\nb", "c\n\\1")
    assert path.read_bytes().decode() == f"{bom}c{ending}\\1{ending}"
    files.write_file("메모", "d\n")
    assert (path.read_bytes().decode(), path.stat().st_mode & 0o777) == (f"{bom}d{ending}", 0o751)
    assert list(root.iterdir()) == [path]


def test_an_edit_touches_only_what_it_names(files, root):
    path = put(root, "a", "x\r\nx\nend\r")
    for old, cause in (("x", "line 1 and again at line 2"), ("z", "not in the file"), ("", "empty")):
        with pytest.raises(ToolError, match=cause):
            files.edit_file("a", old, "y")
    files.edit_file("a", "x", "y", replace_all=True)
    assert path.read_bytes() == b"y\r\ny\nend\r"
    path.chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        files.write_file("a", "z")


def test_a_failed_write_leaves_the_old_file(files, root):
    path = put(root, "a", "old")
    code = (
        "import resource; from goppi.toolsets import Files; files = Files('project', write=True);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); files.write_file('a', 'x' * 1000)"
    )
    assert b"File too large" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    assert (path.read_text(), list(root.iterdir())) == ("old", [path])


def test_edits_at_once_all_land(files, root):
    files.write_file("new/a", "".join(f"<{n}>" for n in range(30)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: files.edit_file("new/a", f"<{n}>", "."), range(30)))
    assert (root / "new/a").read_text() == "." * 30


def test_files_and_memory_do_not_import_mcp():
    code = "import sys; from goppi.toolsets import Files, Memory; print('mcp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
