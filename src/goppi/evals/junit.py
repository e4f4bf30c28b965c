"""A report as JUnit XML, which CI systems show as tests."""

import re
from xml.etree import ElementTree

from goppi.evals.report import Report
from goppi.evals.wording import explanation
from goppi.text.display import escaped

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")  # Not even as a reference.


def junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=report.suite)
    for setting in report.settings:
        name = f"{report.agent} ({setting.label})"
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for case in setting.cases:
            test = _test(suite, name, case.name, case.problems, broken=any(trial.broken for trial in case.trials))
            ElementTree.SubElement(test, "system-out").text = explanation(case)
        if setting.problems:
            _test(suite, name, "(all cases)", setting.problems, broken=False)
    for element in [root, *root]:
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    text = _NOT_XML.sub(lambda match: escaped(match[0]), ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _test(
    suite: ElementTree.Element, group: str, name: str, problems: list[str], *, broken: bool
) -> ElementTree.Element:
    test = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
    if problems:
        problem = ElementTree.SubElement(test, "error" if broken else "failure", message=problems[0].partition("\n")[0])
        problem.text = "\n".join(problems)
    return test
