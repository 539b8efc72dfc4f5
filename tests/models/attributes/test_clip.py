"""`@clip` with a `FakeModel`."""

import pytest
from PIL import Image as Pil

import neurodl
from neurodl.testing import FakeModel

SCORES = {"a.png": {"fox": 0.7, "owl": 0.2, "elk": 0.1}, "b.png": {"fox": 0.3, "owl": 0.36, "elk": 0.34}}
PHOTOS = 'rel photo(p, $load_image(p)) = path(p)  rel path = {"a.png", "b.png"}\n'
LABELS = '["fox", "owl", "elk"]'


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, colour in ("a.png", "red"), ("b.png", "blue"):
        Pil.new("RGB", (4, 4), colour).save(name)


def run_program(source):
    return neurodl.compile(PHOTOS + source, model=FakeModel(SCORES)).run()


def get_probabilities(options):
    source = f"@clip({options}) type kind(bound Tensor, String)  rel out(p, l) = photo(p, m) and kind(m, l)"
    return run_program(source + '  rel animal = {"fox", "owl", "elk"}')["out"].probabilities()


@pytest.mark.parametrize("labels", [LABELS, '["elk", "fox", "owl", "fox"]', 'labels = "animal"'])
def test_every_label_has_its_probability(labels):
    expected = {(path, label): probability for path, scores in SCORES.items() for label, probability in scores.items()}
    assert get_probabilities(labels) == pytest.approx(expected)


def test_labels_under_the_threshold_become_the_unknown_class():
    assert get_probabilities(f'{LABELS}, score_threshold = 0.5, unknown_class = "unsure"') == pytest.approx(
        {("a.png", "fox"): 0.7, ("a.png", "unsure"): 0.3, ("b.png", "unsure"): 1}
    )


def test_unknown_class_may_be_a_label():
    assert get_probabilities(f'{LABELS}, score_threshold = 0.35, unknown_class = "owl"') == pytest.approx(
        {("a.png", "fox"): 0.7, ("a.png", "owl"): 0.3, ("b.png", "owl"): 1}
    )


def test_decide():
    assert get_probabilities(f"{LABELS}, decide = true") == {("a.png", "fox"): 1, ("b.png", "owl"): 1}
    assert get_probabilities(f"{LABELS}, decide = true, score_threshold = 0.5") == {
        ("a.png", "fox"): 1,
        ("b.png", "?"): 1,
    }


def test_labels_from_column_share_events_with_fixed_labels():
    result = run_program(f"""
        @clip({LABELS}) type kind(bound Tensor, String)
        @clip type among(bound Tensor, bound String, String)
        rel both(x, y) = photo("a.png", m) and kind(m, x) and among(m, " owl ;fox; elk;", y)
        query both""")
    assert result["both"].probabilities() == pytest.approx(
        {(x, x): probability for x, probability in SCORES["a.png"].items()}
    )
    assert result.stats.model_calls == 1


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("@clip([]) type k(bound Tensor, String)", "one or more strings"),
        ('@clip("a", "b") type k(bound Tensor, String)', "one list"),
        ('@clip(["a"], promt = "{{}}") type k(bound Tensor, String)', "no option `promt`"),
        ('@clip(["a"], prompt = "a photo") type k(bound Tensor, String)', "same text"),
        ('@clip(["a"], score_threshold = 2) type k(bound Tensor, String)', "from 0 to 1"),
        ('@clip(["a"]) type k(bound String, String)', "needs the columns"),
        ('@clip(["a"]) type k(bound Tensor, bound String)', "needs the columns"),
        ("@plip type k(bound Tensor, String)", "`@plip` without labels"),
        ('@clip(["a"]) type $k(Tensor) -> String', "needs the columns"),
    ],
)
def test_bad_declaration(declaration, message):
    with pytest.raises(neurodl.Error, match=message):
        neurodl.compile(declaration)


def test_unnamed_fake_replaces_declared_model():
    assert get_probabilities(f'{LABELS}, model = "./absent", decide = true') == {
        ("a.png", "fox"): 1,
        ("b.png", "owl"): 1,
    }


def test_image_without_labels_yields_nothing():
    result = run_program("""
        @clip type among(bound Tensor, bound String, String)
        rel labels = {("a.png", " ; "), ("b.png", "fox;owl;elk")}
        rel out(p) = photo(p, m) and labels(p, l) and among(m, l, _)
        query out""")
    assert list(result["out"]) == [("b.png",)] and result.stats.model_calls == 1
