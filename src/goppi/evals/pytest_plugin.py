"""The pytest plugin, which makes each case a test.

pytest loads this module in every project, so it imports the rest of goppi only for a test that has the marker.
A `lazy` import would not do that, because pytest reads every attribute of a plugin.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from goppi.agent import Agent
    from goppi.evals.cases import Case
    from goppi.evals.report import CaseResult

_MARKER = "goppi_cases"
_FIXTURE = "goppi_case"


@dataclass(frozen=True)
class CaseTest:
    case: Case
    options: dict[str, Any]

    def check(self, agent: Agent[Any], **options: Any) -> CaseResult:
        """Run the case, and fail the test if the gate fails. The options are those of `evaluate`."""
        from goppi.evals.evaluation import evaluate
        from goppi.evals.report import explanation
        from goppi.text.display import harmless

        options = self.options | options
        if options.get("update"):
            raise TypeError("A test sees only its own case; write the baseline with goppi eval --update")
        results = [setting.cases[0] for setting in evaluate(agent, [self.case], **options).settings]
        for result in results:
            if not result.passed:
                pytest.fail(harmless(explanation(result)), pytrace=False)
        return results[0]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("goppi").addoption("--goppi-replay", action="store_true", help="Replay goppi's cases, with no key.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}(path, **options): give the test each case of a suite as {_FIXTURE}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not (marker := metafunc.definition.get_closest_marker(_MARKER)):
        return
    from goppi.core.errors import SetupError
    from goppi.evals.cases import load_suite

    if len(marker.args) != 1 or _FIXTURE not in metafunc.fixturenames:
        pytest.fail(f"{_MARKER} takes the path of a suite, and the test must take {_FIXTURE}.", pytrace=False)
    folder = metafunc.definition.path.parent
    options = dict(marker.kwargs)
    if options.get("baseline"):
        options["baseline"] = folder / options["baseline"]
    if metafunc.config.getoption("goppi_replay"):
        options |= {"replay": True, "repeat": 1}
    try:
        cases = load_suite(folder / marker.args[0])
    except SetupError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    metafunc.parametrize(_FIXTURE, [CaseTest(case, options) for case in cases])


def pytest_make_parametrize_id(val: object) -> str | None:
    """If pytest got the id in any other way, it would escape Hangul, and then `-k` would not find the test."""
    return repr(val.case.name)[1:-1] if isinstance(val, CaseTest) else None
