"""`--junit`: one test case for each engine. FAIL is a failure, and all else that is not PASS is an error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from weighbridge.cli.checking.outcomes import Outcome
from weighbridge.cli.checking.reports import headline, report_text
from weighbridge.cli.common import CliError, Status, check_writable, complain, plain, write_file, write_or_rescue
from weighbridge.cli.status import explain, worst


@contextmanager
def verdict_of(command: str, subject: str, junit: Path | None) -> Iterator[list[Outcome]]:
    """The block adds its outcomes to the list. Then they are written as JUnit, and the command exits with the worst."""
    outcomes: list[Outcome] = []
    if junit:
        check_writable(junit)
        if junit.is_file():
            # If this process is killed, CI must not find an earlier run's pass.
            write_file(junit, to_xml(command, [Outcome(subject, error=CliError("the command did not finish"))]))
    try:
        yield outcomes
    except BaseException as error:
        if junit:
            with suppress(CliError):
                write_file(junit, to_xml(command, [*outcomes, Outcome(subject, error=error)]))
        raise
    if not outcomes:
        outcomes.append(Outcome(subject, error=CliError("nothing was checked", Status.INCONCLUSIVE)))
    status = worst([outcome.status for outcome in outcomes])
    if junit:
        try:
            write_or_rescue(junit, to_xml(command, outcomes, subject))
        except CliError as error:
            complain(str(error))
            status = status or Status.USAGE
    raise typer.Exit(status)


def to_xml(command: str, outcomes: list[Outcome], unnamed: str = "") -> bytes:
    from xml.etree import ElementTree

    root = ElementTree.Element("testsuites", name="weighbridge")
    suite = ElementTree.SubElement(root, "testsuite", name=f"weighbridge {command}")
    for outcome in outcomes:
        name, seconds = plain(outcome.engine or unnamed), f"{outcome.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname=f"weighbridge.{command}", name=name, time=seconds)
        report = outcome.report
        if outcome.error is not None:
            lines = [plain(text) for text in explain(outcome.error)[1].split("\n")]
            kind = getattr(outcome.error, "code", "ERROR")
            ElementTree.SubElement(case, "error", type=plain(kind), message=lines[0]).text = "\n".join(lines)
        elif report is not None and not report.ok:
            tag = "failure" if outcome.status == Status.FAIL else "error"
            problem = ElementTree.SubElement(case, tag, type=report.verdict, message=plain(headline(report.message)))
            problem.text = report_text(report.message)
        elif report is not None:
            ElementTree.SubElement(case, "system-out").text = report_text(report.message)
    totals = {
        "tests": str(len(outcomes)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(suite.findall("testcase/error"))),
        "time": f"{max((outcome.seconds for outcome in outcomes), default=0):.3f}",
    }
    root.attrib.update(totals)
    suite.attrib.update(totals, skipped="0", timestamp=time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime()))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"
