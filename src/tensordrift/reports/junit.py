"""JUnit XML for CI: a test case a job or run, so that a CI server's history of a case is the job's."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tensordrift.reports.console import printable
from tensordrift.reports.nights import Night, Outcome, as_text

_NOT_XML = re.compile("[\ufffe\uffff]")  # `printable` has dealt with the other characters that XML forbids


def as_junit(nights: Sequence[Night]) -> str:
    """A fault is a failure. Anything else short of a pass is an error, never a skip, which CI would show as green."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="tensordrift", tests=str(len(nights)))
    for night in nights:
        case = ElementTree.SubElement(suite, "testcase", classname="tensordrift", name=printable(night.job))
        case.set("time", f"{night.summary.seconds if night.summary else 0:.3f}")
        if night.outcome is Outcome.PASS:
            ElementTree.SubElement(case, "system-out").text = as_text(night)
        else:
            tag = "failure" if night.outcome is Outcome.FAIL else "error"
            ElementTree.SubElement(case, tag, type=night.outcome, message=night.brief).text = as_text(night)
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n')
