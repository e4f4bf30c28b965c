import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goppi.text.search_terms import terms
from goppi.tools.search import TextIndex

TOOLS = {
    "refund_payment": "결제를 취소하고 고객에게 환불합니다. 환불 요청이 승인된 뒤에 호출하세요.",
    "track_parcel": "운송장 번호로 택배의 배송 상태를 조회합니다.",
    "send_mail": "고객에게 이메일을 보냅니다.",
    "lend_item": "도서관에서 책을 빌립니다.",
    "reserve_room": "회의실을 예약합니다. 날짜와 인원이 필요합니다.",
    "leave_balance": "직원의 남은 연차 일수를 알려 줍니다.",
    "issue_invoice": "전자세금계산서를 발행합니다.",
    "move_entry": "파일을 다른 폴더로 옮깁니다.",
    "forecast": "도시의 날씨와 비가 올 확률을 가져옵니다.",
    "reset_login": "사용자의 비밀번호를 재설정하고 계정 잠금을 풉니다.",
    "stock_level": "창고에 남은 상품의 재고 수량을 확인합니다.",
    "hail": "차를 부릅니다. 출발지와 도착지가 필요합니다.",
    "createPullRequest": "Open a pull request on GitHub from a branch.",
    "list_pull_requests": "List the pull requests of a repository.",
    "get_issue": "Fetch one issue with its comments.",
    "search": "Search the web for pages.",
    "search_code": "Search source code in repositories. Search by symbol, or search by text.",
    "mergePDFs": "Join several documents into one.",
    "schedule_event": "Schedules a meeting in the calendar and invites the attendees.",
    "run_sql": "Runs a read-only query against the analytics database.",
}


@pytest.fixture(scope="module")
def index():
    return TextIndex(TOOLS.items())


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("환불을 해주세요", "refund_payment"),
        ("결제가 잘못돼서 취소하고 싶어요", "refund_payment"),
        ("배송조회", "track_parcel"),
        ("제 택배는 어디쯤인가요", "track_parcel"),
        ("메일 보내줘", "send_mail"),
        ("보내기", "send_mail"),
        ("책", "lend_item"),
        ("책이 필요해", "lend_item"),
        ("회의실에서 모이려고요", "reserve_room"),
        ("연차가 며칠 남았나요", "leave_balance"),
        ("세금 계산서", "issue_invoice"),
        ("옮겨 줘", "move_entry"),
        ("내일 비는 오나요", "forecast"),
        ("비밀번호가 기억이 안 나요", "reset_login"),
        ("재고는 얼마나 있습니까", "stock_level"),
        ("차 좀 불러줘", "hail"),
        (unicodedata.normalize("NFD", "날씨는"), "forecast"),
        ("create a pull request", "createPullRequest"),
        ("github에서", "createPullRequest"),
        ("listing repositories' pull requests", "list_pull_requests"),
        ("merging a pdf", "mergePDFs"),
        ("scheduling meetings", "schedule_event"),
        ("what is in the databases", "run_sql"),
        ("ＳＱＬ", "run_sql"),
    ],
)
def test_the_right_document_comes_first(index, query, name):
    assert index.search(query, 1) == [name]


def test_shared_endings_alone_match_nothing(index):
    assert index.search("삭제합니다", 5) == []


def test_a_named_document_comes_first(index):
    assert index.search("Search", 5) == ["search", "search_code"]
    assert index.search("pull requests of a repository, with get_issue를", 1) == ["get_issue"]
    assert index.search("search code", 1) == ["search_code"]


def test_a_name_counts_for_more_than_text():
    others = [(f"other{n}", "nothing here") for n in range(5)]
    index = TextIndex([("get_thing", "invoice data"), ("get_invoice", "thing data"), *others])
    assert index.search("invoices", 5) == ["get_invoice", "get_thing"]


@given(st.text(st.characters()) | st.text('"*^:()-+{}, NEARORD책\x00\ud800'))
def test_no_text_is_query_syntax(text):
    assert all(term.isalnum() or not term.isascii() for term in terms(text).split())
    assert TextIndex([("a", "zebra"), ("b", text)]).search(f"{text} NOT zebra", 5).count("a") == 1


def test_threads_share_a_large_index():
    index = TextIndex((f"tool_{n}", f"{n}번 창고의 재고를 조회합니다") for n in range(5000))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: index.search(f"{n}번 창고는", 1), range(0, 5000, 250)))
    assert found == [[f"tool_{n}"] for n in range(0, 5000, 250)]


def test_a_longer_description_does_not_sink_a_name_that_fits():
    others = [(f"other{n}", "Some further advice follows. " * 10) for n in range(9)]
    fitting = ("DeleteBucket", "Deletes a bucket. " + "Some further advice follows. " * 15)
    index = TextIndex([("DeleteBucketAnalyticsConfiguration", "Deletes a setting of a bucket."), fitting, *others])
    assert index.search("delete a bucket", 1) == ["DeleteBucket"]
