"""Programs, results, relations and scallopy contexts that release 0.2.0 pickled still load.

Release 0.2.0 wrote the files in `release_0_2_0/pickles/`: never regenerate them.
"""

import subprocess
import sys
from pathlib import Path

import pytest

PICKLE_DIRECTORY = Path(__file__).parent / "release_0_2_0" / "pickles"
RESULT_TEXT = 'row: {0.5::("a", 1180591620717411303424, t"2020-01-02 00:00:00 UTC", d"R1MO P2D", 0.25)}'


@pytest.mark.parametrize(
    ("name", "statement", "expected"),
    [
        ("program", "print(loaded.run())", RESULT_TEXT),
        ("result", "print(loaded, loaded.stats.model_calls)", f"{RESULT_TEXT} 0"),
        ("relation", "print(loaded[0][:2], *loaded.probabilities().values())", f"('a', {2**70}) 0.5"),
        ("context", "loaded.run(); print(loaded.relation('name'))", "[('Ada',)]"),
    ],
)
def test_pickle_loads_before_neurodl_is_imported(name, statement, expected):
    script = f"import pickle, sys; loaded = pickle.load(sys.stdin.buffer); {statement}"
    data = (PICKLE_DIRECTORY / f"{name}.pkl").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", script], input=data).decode().strip() == expected
