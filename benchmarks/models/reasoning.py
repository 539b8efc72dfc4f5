"""Measures the accuracy of extraction plus rules, against the same model prompted directly and with `cot`.

python -m benchmarks.models.reasoning --data DIRECTORY [--model NAME] [--rows N] [SET ...]

The directory has two files of BIG-Bench Hard and the first 300 lines of GSM8K's test set, under the names in `SETS`.
Answers are cached, so an interrupted run resumes.
"""

import argparse
import json
import math
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import neurodl
from benchmarks.timing import print_header, print_row

PROGRAMS = Path(__file__).parents[2] / "programs"
# The programs were developed on these first rows of each set, so those rows are never scored.
DEVELOPMENT_ROW_COUNT = 8
# Serves both baselines. A truncated reply counts as wrong.
BASELINE_PROGRAM = """
@gpt("{{problem}}\\nAnswer: {{answer}}", on_error = "failed", %s)
type ask(bound problem: String, free answer: %s)
type puzzle(id: i32, problem: String)
rel answer(id, a) = puzzle(id, problem) and ask(problem, a)
query answer
query failed
"""


class Puzzle(NamedTuple):
    # The original text, including any options.
    text: str
    # The columns of a program's `puzzle` after its id. Options are not among them.
    columns: tuple[str, ...]
    # The correct option's letter, or the correct number.
    target: str | float
    options: dict[str, str]


def read_choices(path: Path) -> list[Puzzle]:
    puzzles = []
    for example in json.loads(path.read_text("utf-8"))["examples"]:
        problem, _, options_text = example["input"].partition("\nOptions:\n")
        story, _, question = problem.replace("\n", " ").rpartition(". ")
        options = dict(re.findall(r"^\((\w)\) (.*)$", options_text, re.MULTILINE))
        puzzles.append(Puzzle(example["input"], (story + ".", question), example["target"][1], options))
    return puzzles


def read_sums(path: Path) -> list[Puzzle]:
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    return [
        Puzzle(row["question"], (row["question"],), float(row["answer"].split("####")[1].replace(",", "")), {})
        for row in rows
    ]


def is_correct_date(puzzle: Puzzle, answer: Any) -> bool:
    return f"{answer:%m/%d/%Y}" == puzzle.options[str(puzzle.target)]


def is_correct_option(puzzle: Puzzle, answer: str) -> bool:
    """Return whether `answer` contains the correct option and no other, as "a red ball" contains "red ball"."""
    named = [letter for letter, option in puzzle.options.items() if option.lower() in answer.lower()]
    return named == [puzzle.target]


def is_correct_target(puzzle: Puzzle, answer: Any) -> bool:
    return answer == puzzle.target if puzzle.options else math.isclose(answer, float(puzzle.target))


# By program name: the set's file, its reader, and the check for the program's answers.
SETS = {
    "dates": ("date_understanding.json", read_choices, is_correct_date),
    "shuffled_objects": ("tracking_shuffled_objects_five_objects.json", read_choices, is_correct_option),
    "school_sums": ("gsm8k_first_300.jsonl", read_sums, is_correct_target),
}


def compile_baseline(puzzles: Sequence[Puzzle], options: str) -> neurodl.Program:
    letters = sorted({letter for puzzle in puzzles for letter in puzzle.options})
    if letters:
        return neurodl.compile(
            BASELINE_PROGRAM % (f"choices = {json.dumps(letters)}, decide = true, {options}", "String")
        )
    return neurodl.compile(BASELINE_PROGRAM % (options, "f64"))


def score_program(
    program: neurodl.Program,
    puzzles: Sequence[Puzzle],
    columns: Callable[[Puzzle], tuple[str, ...]],
    is_correct: Callable[[Puzzle, Any], bool],
    **options: Any,
) -> tuple[int, int]:
    """Return the number of puzzles with only the correct answer, and the number with no answer."""
    facts = [(number, *columns(puzzle)) for number, puzzle in enumerate(puzzles)]
    answers: dict[int, set[bool]] = {}
    for number, answer in program.run({"puzzle": facts}, **options)["answer"]:
        answers.setdefault(number, set()).add(is_correct(puzzles[number], answer))
    return list(answers.values()).count({True}), len(puzzles) - len(answers)


def compute_wilson_interval(correct_count: int, row_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the accuracy."""
    z = 1.96
    middle = correct_count + z * z / 2
    margin = z * math.sqrt(correct_count * (row_count - correct_count) / row_count + z * z / 4)
    return max(middle - margin, 0) / (row_count + z * z), (middle + margin) / (row_count + z * z)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)} (default: all)")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--cache")
    parser.add_argument("--method", choices=["direct", "cot", "rules"], action="append", help="default: all")
    parser.add_argument("--rows", type=int, default=20, help="per set; a larger sample includes a smaller")
    parser.add_argument("--max-tokens", type=int, default=512, help="for the reasoning under `cot`")
    arguments = parser.parse_args()
    if arguments.rows < 1 or set(arguments.sets) - set(SETS):
        parser.error(f"give at least one row, and sets among {', '.join(SETS)}")

    print_header("Set", "Method", "Correct", "95% interval", "No answer")
    for name in arguments.sets or SETS:
        file, read, is_correct = SETS[name]
        held_out = read(arguments.data / file)[DEVELOPMENT_ROW_COUNT:]
        random.Random(0).shuffle(held_out)
        puzzles = held_out[: arguments.rows]
        reasoning = f"cot = true, max_tokens = {arguments.max_tokens}"
        methods = {
            "direct": (compile_baseline(held_out, ""), lambda puzzle: (puzzle.text,), is_correct_target),
            "cot": (compile_baseline(held_out, reasoning), lambda puzzle: (puzzle.text,), is_correct_target),
            "rules": (neurodl.load(PROGRAMS / f"{name}.ndl"), lambda puzzle: puzzle.columns, is_correct),
        }
        for method in arguments.method or methods:
            program, columns, check_answer = methods[method]
            correct_count, unanswered_count = score_program(
                program, puzzles, columns, check_answer, model=arguments.model, cache=arguments.cache
            )
            low, high = compute_wilson_interval(correct_count, len(puzzles))
            print_row(name, method, f"{correct_count} of {len(puzzles)}", f"{low:.0%} to {high:.0%}", unanswered_count)


if __name__ == "__main__":
    main()
