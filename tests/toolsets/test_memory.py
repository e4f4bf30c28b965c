import os
import re
import subprocess
import sys
import unicodedata

import pytest
from helpdesk import outcomes, results

from goppi import Context, SetupError, ToolError
from goppi.testing import call
from goppi.toolsets import Files, Memory

LESSON = "Refunds over $100 need a manager.\nAsk in the billing channel.\n"
PATH = "/memories/refunds.md"


class User:
    def __init__(self, memory, owner=None, deps=None):
        self.tools, self.ctx = {tool.name: tool for tool in memory}, Context(deps, "run", owner=owner)

    def __call__(self, command, path=None, **fields):
        return self.tools["memory"](ctx=self.ctx, command=command, **({"path": path} if path else {}), **fields)

    def search(self, query):
        return self.tools["search_memory"](query=query, ctx=self.ctx)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "memory").mkdir()
    return tmp_path / "memory"


@pytest.fixture
def user(root):
    return User(Memory(root))


def test_a_later_run_of_the_same_owner_finds_the_lesson(scripted):
    look = [call("memory", command="view", path="/memories"), call("search_memory", query="billing")]
    save = call("memory", command="create", path=PATH, file_text=LESSON)
    agent, model = scripted([save, "Saved", look, "Found", look, "None"], tools=[Memory("new/memory")])
    for owner in ("ann", "ann", "bob"):
        agent.run("Go", owner=owner)
    assert {"type": "memory_20250818", "name": "memory"}.items() <= model.requests[0].body["tools"][0].items()
    assert [f"{PATH}\tRefunds over $100 need a manager." in text for text in results(model.requests[3])] == [True] * 2
    assert [text.startswith("No memor") for text in results(model.requests[5])] == [True] * 2


def test_viewing_again_is_a_read_and_not_a_held_write(scripted, root):
    view = call("memory", command="view", path="/memories")
    agent, _ = scripted([view, view, "Done"], tools=[Memory(root)])
    assert outcomes(agent.run("Go")) == ["ok", "ok"]


def test_every_command(user, root):
    user("create", PATH, file_text=LESSON.rstrip())
    user("str_replace", PATH, old_str="$100", new_str="$200")
    user("insert", PATH, insert_line=2, insert_text="Last.")
    user("insert", PATH, insert_line=1, insert_text="Second.\n")
    user("rename", old_path=PATH, new_path="/memories/결제/환불.md")
    text = "Refunds over $200 need a manager.\nSecond.\nAsk in the billing channel.\nLast.\n"
    assert (root / "결제/환불.md").read_text() == text
    assert user("view", "/memories/결제/환불.md", view_range=[4, -1]) == "4\tLast."
    user("delete", "/memories/결제")
    assert list(root.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "fields", "cause"),
    [
        *[
            ("create", {"path": "/memories/b", "file_text": text}, "sums it up")
            for text in ("", "\nA late summary", "# Notes\nText", "---\na: b\n---", "word " * 50)
        ],
        ("str_replace", {"path": PATH, "old_str": "Refunds over $100 need a manager.", "new_str": ""}, "sums it up"),
        ("insert", {"path": PATH, "insert_line": 0, "insert_text": "\n"}, "sums it up"),
        ("insert", {"path": PATH, "insert_line": 3, "insert_text": "x"}, "from 0 to 2"),
        ("insert", {"path": PATH, "insert_line": 1, "insert_text": "가" * 11_000}, "limit of 32,000"),
        ("create", {"path": PATH, "file_text": "Another lesson here"}, "exists already"),
        ("create", {"path": "/memories/b"}, "file_text"),
        ("rename", {"old_path": "/memories/none", "new_path": "/memories/a/b"}, "No such file"),
        ("rename", {"old_path": PATH, "new_path": PATH + "/b"}, "into itself"),
        ("delete", {"path": "/memories/a/.."}, "inside /memories"),
        ("view", {"path": PATH, "view_range": [2, 1]}, "view_range"),
    ],
)
def test_a_bad_change_is_explained_and_changes_nothing(user, root, command, fields, cause):
    user("create", PATH, file_text=LESSON)
    with pytest.raises(ToolError, match=cause):
        user(command, **fields)
    assert {path.name: path.read_text() for path in root.iterdir()} == {"refunds.md": LESSON}


def test_a_full_memory_takes_no_new_file_and_leaves_other_scopes_room(root):
    memory = Memory(root, max_files=1)
    for owner in ("ann", None):
        User(memory, owner)("create", PATH, file_text=LESSON)
    with pytest.raises(ToolError, match="full at 1"):
        User(memory)("create", "/memories/b", file_text=LESSON)


def test_no_path_or_link_leaves_the_scope(user, root, tmp_path):
    memory = Memory(root)
    User(memory, "ann")("create", PATH, file_text="The SECRET of Ann")
    anns = memory.folder_of("ann")
    (tmp_path / "outside").write_text("The SECRET outside")
    for name, target in {"file": tmp_path / "outside", "dir": tmp_path, "ann": anns, "new": tmp_path / "new"}.items():
        (root / name).symlink_to(target)
    user("create", PATH, file_text=LESSON)
    inside = ["../outside", "file", "dir/outside", "ann/refunds.md", "new", f"{anns.relative_to(root)}/refunds.md"]
    for path in [*(f"/memories/{name}" for name in inside), "/memories-other/a", str(tmp_path / "outside")]:
        for command, fields in [
            ("view", {"path": path}),
            ("create", {"path": path, "file_text": LESSON}),
            ("str_replace", {"path": path, "old_str": "SECRET"}),
            ("insert", {"path": path, "insert_line": 1, "insert_text": "x"}),
            ("delete", {"path": path}),
            ("rename", {"old_path": path, "new_path": "/memories/mine"}),
            ("rename", {"old_path": PATH, "new_path": path}),
        ]:
            with pytest.raises(ToolError, match=r"not allowed|starts with /memories/"):
                user(command, **fields)
    assert "SECRET" not in user("view", "/memories") + user.search("secret") + Files(root).grep_files("SECRET")
    with pytest.raises(ToolError, match="not allowed"):
        User(memory, "bob")("view", f"/memories/../{anns.name}/refunds.md")


def test_any_two_scope_names_get_folders_of_their_own(root):
    names = [
        "ann",
        "Ann",
        "ann ",
        "",
        ".",
        "..",
        "../ann",
        "/",
        "a\0",
        "\ud800",
        "김철수",
        "이영희",
        "x" * 5000,
        "None",
    ]
    memory = Memory(root)
    for name in names:
        User(memory, name)("create", PATH, file_text=LESSON)
    folders = [path.parent for path in root.rglob("refunds.md")]
    assert len({folder.name.lower() for folder in folders}) == len(names)
    assert {folder.parent for folder in folders} == {root / ".goppi-scopes"}


def test_a_scope_function_shares_on_purpose_and_never_by_accident(root):
    memory = Memory(root, scope=lambda ctx: ctx.deps.get("team"))
    User(memory, "ann", {"team": 7})("create", PATH, file_text=LESSON)
    assert PATH in User(memory, "bob", {"team": 7}).search("refund")
    assert PATH not in User(memory, "ann", {"team": 8}).search("refund")
    for deps in ({}, {"team": ""}, {"team": object()}):
        with pytest.raises(ToolError, match="not a name"):
            User(memory, "ann", deps)("view", "/memories")
    with pytest.raises(SetupError, match="function of Context"):
        Memory(root, scope="team")


def test_files_edited_by_hand_read_like_clean_ones(user, root):
    assert user.search("승인을").startswith("No memory")
    path = root / unicodedata.normalize("NFD", "환불.md")
    path.write_bytes("\ufeff# 환불은 팀장 승인이 필요하다\r\n자세히\r\n".encode())
    (root / "broken.md").write_bytes(b"\xff\xfe")
    assert user.search("승인을") == "/memories/환불.md\t환불은 팀장 승인이 필요하다"
    assert "broken.md\t[This file is not UTF-8" in user("view", "/memories")
    user("insert", "/memories/환불.md", insert_line=0, insert_text="새 요약 한 줄")
    assert path.read_bytes().decode() == "\ufeff새 요약 한 줄\r\n# 환불은 팀장 승인이 필요하다\r\n자세히\r\n"
    assert user("view", "/memories/환불.md", view_range=[1, 1]) == "1\t새 요약 한 줄"
    path.write_text("배송은 사흘 걸린다")
    assert user.search("승인을").startswith("No memory")


def test_a_large_memory_lists_the_newest_and_finds_the_rest(user, root):
    count = 10_000
    (root / "orders").mkdir()
    for number in range(count):
        path = root / f"orders/{number}.md"
        path.write_text(f"주문 {number}번은 직접 확인한다\n")
        os.utime(path, (number, number))
    listing = user("view", "/memories")
    assert len(listing.encode()) < 13_000
    assert listing.split("\n")[1].startswith(f"/memories/orders/{count - 1}.md")
    assert f"/memories/orders/\t[{count:,} files]" in listing
    start = int(re.search(r"view_range=\[(\d+)", listing)[1])
    assert f"/{count - start}.md" not in listing
    assert f"/{count - start}.md" in user("view", "/memories", view_range=[start, -1]).split("\n")[1]
    assert user.search("17번 주문을").startswith("/memories/orders/17.md")


def test_processes_that_write_at_once_lose_nothing_and_show_no_half_file(user, root):
    user("create", PATH, file_text=LESSON)
    code = (
        "import sys; from goppi import Context; from goppi.toolsets import Memory\n"
        "tool = next(iter(Memory('memory'))); print(flush=True); input()\n"
        f"for n in range(25): tool(Context(None, 'r'), 'insert', path='{PATH}', insert_line=1, insert_text=sys.argv[1])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", code, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    while any(writer.poll() is None for writer in writers):
        assert user("view", PATH).endswith("billing channel.")
    for writer in writers:
        writer.communicate()
    assert sorted((root / "refunds.md").read_text().split("\n")[1:-2]) == sorted("abc" * 25)
