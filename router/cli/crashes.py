"""`bulkhead crashes`: lists and shows crash reports."""

import sys
from pathlib import Path

from pydantic import ValidationError

from router.cli.output import CommandError, plain, print_table
from router.telemetry.crashes import CrashReport, HeldRequest, report_paths, reports_dir


def list_reports(state_dir: Path) -> None:
    reports = []
    for path in report_paths(state_dir):
        try:
            reports.append(_read(path))
        except CommandError as error:
            print(error, file=sys.stderr)
    if not reports:
        print(f"No crash reports in {reports_dir(state_dir)}")
        return
    print_table(
        ("report", "model", "cause", "held", "verdict"),
        ((r.id, r.model, r.cause[:100], len(r.requests), r.verdict) for r in reports),
    )


def show_report(state_dir: Path, id: str) -> None:
    """`id` may be the start of an id, or `last`."""
    paths = report_paths(state_dir)
    paths = paths[-1:] if id == "last" else [path for path in paths if path.name.startswith(id)]
    if len(paths) != 1:
        raise CommandError(f"{len(paths)} reports in {reports_dir(state_dir)} match {id!r}.")
    report = _read(paths[0])
    print(
        plain(
            f"model    {report.model} (generation {report.generation}, pid {report.pid})\n"
            f"time     {report.time.astimezone():%Y-%m-%d %H:%M:%S %Z}\n"
            f"cause    {report.cause}\nverdict  {report.verdict}\nfile     {paths[0]}\n"
        )
    )
    if report.requests:
        print_table(
            ("request", "prompt tokens", "generated", "strikes", "outcome", "waited", "prompt"),
            map(_row, report.requests),
        )
    for title, text in (("Stacks", report.stacks), ("End of the engine's output", report.output)):
        if text.strip():
            print(f"\n{title}:\n{plain(text.rstrip())}")


def _row(held: HeldRequest) -> tuple[object, ...]:
    waited = None if held.waited_seconds is None else f"{held.waited_seconds:.2f} s"
    counts = (held.prompt_tokens, held.generated_tokens, held.strikes)
    return (held.id, *counts, held.outcome, waited, held.prompt)


def _read(path: Path) -> CrashReport:
    try:
        return CrashReport.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise CommandError(f"{path} is not a crash report in format version 1.") from error
