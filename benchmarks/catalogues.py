"""Compares `programs/catalogues.ndl` with a pandas solution, by F1 and by the time of a whole process."""

import argparse
import csv
import sys
from pathlib import Path

from benchmarks.timing import NEURODL, PYTHON, print_header, print_row, time_process

PROGRAM = Path(__file__).parents[1] / "programs" / "catalogues.ndl"
MIN_SIMILARITY = 0.3


def match_with_pandas(directory: Path) -> None:
    """Print the assignment with the largest total TF-IDF cosine."""
    import pandas as pd
    from scipy.optimize import linear_sum_assignment
    from sklearn.feature_extraction.text import TfidfVectorizer

    left, right = (pd.read_csv(directory / f"{side}.csv") for side in ("left", "right"))
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3)).fit_transform(pd.concat([left.text, right.text]))
    scores = (vectors[: len(left)] @ vectors[len(left) :].T).toarray()
    rows, columns = linear_sum_assignment(scores, maximize=True)
    pairs = pd.DataFrame({"left": left.id.values[rows], "right": right.id.values[columns]})
    pairs[scores[rows, columns] >= MIN_SIMILARITY].to_csv(sys.stdout, index=False)


def parse_pairs(text: str) -> set[tuple[str, ...]]:
    return set(map(tuple, csv.reader(text.splitlines()[1:])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with left.csv, right.csv and matches.csv")
    parser.add_argument("--pandas", action="store_true", help="only print the matches of the pandas solution")
    arguments = parser.parse_args()
    if arguments.pandas:
        match_with_pandas(arguments.data)
        return
    inputs = [f"--input={side}={arguments.data / side}.csv" for side in ("left", "right")]
    commands = {
        "neurodl": [NEURODL, "run", PROGRAM, *inputs, "--format=csv"],
        "pandas": [PYTHON, "-m", "benchmarks.catalogues", arguments.data, "--pandas"],
    }
    expected = parse_pairs((arguments.data / "matches.csv").read_text("utf-8"))
    print_header("Solution", "Precision", "Recall", "F1", "Seconds", "Peak MB")
    for name, command in commands.items():
        timing = time_process(command, repeat=3)
        actual = parse_pairs(timing.output)
        correct_count = len(actual & expected)
        f1 = 2 * correct_count / (len(actual) + len(expected))
        precision, recall = correct_count / len(actual), correct_count / len(expected)
        print_row(name, precision, recall, f1, timing.seconds, round(timing.megabytes))


if __name__ == "__main__":
    main()
