"""Data frames, arrays, database rows and plain objects, as tools return them."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sqlalchemy import ForeignKey, create_engine, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, selectinload

from goppi import Tool, ToolError

ORDERS = pd.DataFrame(
    {
        "이름": ["김", None],
        "shipped": pd.to_datetime(["2026-01-02", None]),
        "count": pd.array([2**60 + 1, None], dtype="Int64"),
    }
)
RECORDS = [
    {"이름": "김", "shipped": "2026-01-02T00:00:00", "count": 2**60 + 1},
    {"이름": None, "shipped": None, "count": None},
]


@dataclass
class Box:
    inside: Any


class Ticket:
    def __init__(self):
        self.id, self.tags = 7, {"급함"}


class Client:
    def __init__(self):
        self.key, self._session = "SECRET", None


class Login:
    def __init__(self):
        self.password = "SECRET"

    def __repr__(self):
        return "<Login kim>"


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    password: Mapped[str | None] = mapped_column(deferred=True)
    orders: Mapped[list[Order]] = relationship(back_populates="user")


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    user: Mapped[User] = relationship(back_populates="orders", lazy="joined")


@pytest.fixture
def data(use):
    def run(function):
        result = use(Tool(function, name="get"))
        assert not result.get("is_error"), result["content"]
        return json.loads(result["content"])

    return run


@pytest.fixture
def session():
    engine = create_engine("sqlite:///shop.db")
    Base.metadata.create_all(engine)
    with Session(engine) as setup:
        setup.add(User(id=1, name="김", password="SECRET", orders=[Order(id=9)]))
        setup.commit()
    with Session(engine) as session:
        yield session
    engine.dispose()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (ORDERS, RECORDS),
        (ORDERS.set_index("이름"), RECORDS),
        (ORDERS.iloc[1:], [{"index": 1} | RECORDS[1]]),
        (ORDERS[["shipped"]].to_dict("records"), [{"shipped": "2026-01-02T00:00:00"}, {"shipped": None}]),
        (ORDERS.iloc[1], RECORDS[1]),
        (Box([pd.NaT, pd.NA, ORDERS]), {"inside": [None, None, RECORDS]}),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), [{"id": 1, "id_2": 2}]),
        (pd.DataFrame({"a": ["x"], "n": [2]}).groupby("a").agg(["sum"]), [{"a": "x", "n.sum": 2}]),
        (pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
        (pd.Series([1.5, None], index=["a", "a"]), [{"index": "a", "value": 1.5}, {"index": "a", "value": None}]),
        (ORDERS["shipped"].value_counts(dropna=False), {"2026-01-02T00:00:00": 1, "None": 1}),
        (pd.Series([3], index=pd.period_range("2026-01", periods=1, freq="M")), {"2026-01": 3}),
        ({np.int64(1): [np.int64(2), np.float32(0.5), np.bool_(True), np.str_("김")]}, {"1": [2, 0.5, True, "김"]}),
        (np.array(["2026-01-02", "NaT"], dtype="datetime64[ns]"), ["2026-01-02T00:00:00.000000000", None]),
        (np.array([(1, 2.5)], dtype=[("id", "i4"), ("kg", "f8")]), [{"id": 1, "kg": 2.5}]),
        ([iter([1]), Box(pd.NaT)], [[1], {"inside": None}]),
        (ElementTree.fromstring("<a>김</a>"), "<a>김</a>"),
        (Ticket(), {"id": 7, "tags": ["급함"]}),
        (SimpleNamespace(a=1), {"a": 1}),
        ([ValueError("why")], ["why"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_reaches_the_model_whole(data, value, expected):
    assert data(lambda: value) == expected


@pytest.mark.parametrize("value", [object(), Client(), Login(), print], ids=lambda value: type(value).__name__)
def test_an_object_with_no_useful_form_is_an_error_that_shows_nothing_of_it(use, value):
    result = use(Tool(lambda: [Box(value)], name="get"))
    assert result["is_error"] and "SECRET" not in result["content"]
    assert f"The call ran, but its result cannot be sent: a {type(value).__name__} has no useful" in result["content"]


def test_an_error_that_holds_such_an_object_still_arrives(use):
    def fail():
        raise ToolError({"why": "busy", "client": Client()})

    assert use(fail)["content"].startswith("{'why': 'busy'")


def test_orm_objects_give_their_columns_and_what_was_loaded_with_them(data, session):
    kim = {"id": 1, "name": "김"}
    assert data(lambda: session.get(User, 1)) == kim
    assert data(lambda: session.query(User)) == data(lambda: session.scalars(select(User))) == [kim]
    assert data(lambda: session.execute(select(User, Order.id).join(Order))) == [{"User": kim, "id": 9}]
    with_orders = select(User).options(selectinload(User.orders))
    assert data(lambda: session.scalars(with_orders).all()) == [kim | {"orders": [{"id": 9, "user_id": 1}]}]


def test_an_orm_object_that_was_just_committed_is_loaded_again_or_is_an_error(data, use, session):
    def add():
        session.add(user := User(name="이"))
        session.commit()
        return {"added": user}

    def add_and_close():
        with session:
            return add()

    assert data(add) == {"added": {"id": 2, "name": "이"}}
    assert "expire_on_commit=False" in use(add_and_close)["content"]


def test_rows_keep_two_columns_of_one_name(data, session):
    join = "select users.id, orders.id from users join orders"
    assert data(lambda: session.execute(text(join))) == [{"id": 1, "id_2": 9}]
    assert data(lambda: session.execute(text("select name from users")).mappings()) == [{"name": "김"}]
    with closing(sqlite3.connect("shop.db")) as db:
        db.row_factory = sqlite3.Row
        rows = db.execute(join).fetchall()
    assert data(lambda: rows) == [{"id": 1, "id_2": 9}]


def test_goppi_imports_none_of_these_libraries():
    code = (
        "import sys; from goppi.tools.results import result_content; result_content([range(2)]);"
        "print(sys.modules.keys() & {'pandas', 'numpy', 'sqlalchemy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
