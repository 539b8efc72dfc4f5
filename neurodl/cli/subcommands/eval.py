"""`neurodl eval`: scores relations against a ground truth."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_program_flags, load_program
from neurodl.cli.reports import add_report_flags, print_report
from neurodl.errors import UsageError

SUMMARY = "measure the accuracy and calibration of relations against correct rows"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE --ground-truth REL=PATH [options]"
    help_text = "the correct rows of a relation or a model predicate; repeatable"
    parser.add_argument("--ground-truth", metavar="REL=PATH", action="append", required=True, help=help_text)
    help_text = "find the threshold that reaches this precision with 95%% confidence, and its coverage"
    parser.add_argument("--min-precision", metavar="P", type=float, help=help_text)
    add_report_flags(parser, "table, json or html", ".html for a page with charts, .json or .txt")
    add_program_flags(parser)


def run_command(arguments: Namespace) -> None:
    from neurodl.api.analysis.evaluation import Evaluation, evaluate_relations

    paths: dict[str, str] = {}
    for text in arguments.ground_truth:
        name, _, path = text.partition("=")
        if not (name and path) or paths.setdefault(name, path) != path:
            raise UsageError(f"--ground-truth must be REL=PATH, with one path for each relation, not {text!r}")
    program = load_program(arguments)
    print_report(
        arguments, Evaluation, lambda: evaluate_relations(program, paths, min_precision=arguments.min_precision)
    )
