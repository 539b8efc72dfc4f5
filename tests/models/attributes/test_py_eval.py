import pytest

import neurodl


def evaluate_texts(type_, texts):
    source = f"@py_eval type $calc(String) -> {type_}\ntype text(String)\nrel out(t, $calc(t)) = text(t)"
    return dict(list(neurodl.compile(source).run({"text": texts})["out"]))


def test_arithmetic():
    expected = {" 2 + 3 * 4": 14, "-(7 // 2) % 5": 2, "2 ** -1": 0.5, "1_000 / 8": 125, "1e2 # in all": 100}
    assert evaluate_texts("f64", list(expected)) == expected
    assert evaluate_texts("u8", ["6 / 3", "7 / 2", "255 + 1", "1 < 2"]) == {"6 / 3": 2}
    assert evaluate_texts("bool", ["1 < 2 <= 2", "1 + 1"]) == {"1 < 2 <= 2": True}
    assert evaluate_texts("String", ["2 ** 70"]) == {"2 ** 70": str(2**70)}


@pytest.mark.parametrize("type_", ["f32", "i64"])
def test_non_arithmetic_input_fails(type_, tmp_path, recwarn):
    texts = [f"open({str(tmp_path / 'made')!r}, 'w')", "x", "'a' * 3", "().__class__", "1 +", "", "1\0", "1j"]
    texts += [
        "1 / 0",
        "1if 1else 2",
        "'\\d'",
        "9 ** 9 ** 9",
        "1 << 99999999999",
        "1e308 * 10",
        "(-8) ** 0.5",
        "10 ** 60",
        "0.1 ** -999",
    ]
    texts += ["(" * 900 + "1" + ")" * 900, "-" * 1900 + "x", "1+" * 5000 + "1"]
    assert evaluate_texts(type_, texts) == {}
    # Python's own SyntaxWarnings must not leak.
    assert [warning.category for warning in recwarn] == [neurodl.NeurodlWarning]
    assert f"dropped {len(texts)} derivations" in str(recwarn[0].message)
    assert not (tmp_path / "made").exists()
