"""Each program in `programs/` runs, from another directory, and derives the expected rows from a fake's answers.

The test of `programs/NAME.ndl` is `test_NAME`.
"""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pytest import approx

import neurodl
from neurodl.testing import FakeModel

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "programs"
NAMES = {path.stem for path in PROGRAMS.glob("*.ndl")}


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """A function that runs the test's program. Each keyword maps a model predicate to a fake or to its answers."""
    monkeypatch.chdir(tmp_path)
    program = neurodl.load(PROGRAMS / f"{request.node.name.removeprefix('test_')}.ndl")

    def run_program(facts=None, /, **models):
        fakes = {
            name: answers if isinstance(answers, FakeModel) else FakeModel(answers) for name, answers in models.items()
        }
        result = program.run(facts or {}, model=fakes or None)
        assert [str(warning) for warning in result.warnings] == []
        return result

    return run_program


def create_topic_embedder(*patterns):
    """Return an embedder with one dimension for each pattern, and a small component that all texts share."""
    return lambda text: [0.1, *(float(bool(re.search(pattern, text, re.IGNORECASE))) for pattern in patterns)]


def list_inputs(fake):
    return sorted(call.inputs for call in fake.calls)


def test_the_index_lists_every_program():
    index = (ROOT / "docs/programs.md").read_text("utf-8")
    assert set(re.findall(r"^\| \[(\w+)\]\(\.\./programs/\1\.ndl\)", index, re.MULTILINE)) == NAMES


def test_every_program_has_a_test():
    assert {name for name in NAMES if f"test_{name}" not in globals()} == set()


def test_every_image_is_credited():
    directory = PROGRAMS / "pictures"
    credited = set(re.findall(r"`([^`]+)`", (directory / "CREDITS.md").read_text("utf-8")))
    assert {path.relative_to(directory).as_posix() for path in directory.rglob("*.jpg")} <= credited


# No model


def test_parts(run):
    result = run()
    assert dict(list(result["to_buy"]))["spoke"] == 64
    assert [assembly for assembly, _ in result["held_up"]] == ["bicycle", "hub", "wheel"]


def test_bigrams(run):
    result = run()
    assert list(result["greedy"]) == [("the bird sings .", approx(0.2))]
    assert list(result["beam"]) == [("a fox runs .", approx(0.4)), ("the bird sings .", approx(0.2))]


# Language models


def test_mountains(run):
    assert ("K2", 8611) in run(height=FakeModel({"K2": 8611}, default=1))["mount_height"]


def test_sentiment(run):
    def create_model(probability):
        return FakeModel({"kettle": {"positive": probability, "negative": 1 - probability}}, default="negative")

    positive = run(zero_shot=create_model(0.5), one_shot=create_model(0.6), few_shot=create_model(0.9))[
        "positive"
    ].probabilities()
    assert {shots: p for (shots, review), p in positive.items() if p} == approx({0: 0.5, 1: 0.6, 3: 0.9})


def test_verbalizer(run):
    probabilities = {"football": 0.3, "sports": 0.3, "money": 0.4}
    filed = run(about=FakeModel({"goal": probabilities}, default="science"))["filed"].probabilities()
    assert filed["Late goal wins the cup final.", "sport"] == approx(0.6)
    assert len(filed) == 3


def test_last_letters(run):
    result = run(
        direct=lambda task: "NOL",
        reasoned=lambda task: ValueError("cut off"),
        word=lambda task: ["Lind", "Nadia", "Okafor"],
    )
    assert list(result["answer"]) == [("direct", "NOL"), ("rules", "ard")]
    assert len(result["failed"]) == 1


def test_judge(run):
    result = run(prefers=lambda question, a, b: "B" if b == "Honey." else "A")
    assert list(result["winner"]) == [("What do bees make?", "new")]
    assert list(result["tie"]) == [("Name a primary colour.",)]


def test_revise(run):
    def get_draft_lengths(rewrite):
        result = run(write=lambda product: "x" * 50, critique=lambda slogan: "long", rewrite=rewrite)
        assert result["final"][0][1] == result["draft"][-1][2]
        return [len(slogan) for _, _, slogan in result["draft"]]

    assert get_draft_lengths(lambda slogan, criticism: slogan[:20]) == [50, 20]
    assert get_draft_lengths(lambda slogan, criticism: slogan + "!") == [50, 51, 52]


def test_injection_screen(run):
    screen, topic = FakeModel({"passwords": "malicious"}, default="friendly"), FakeModel({"parcel": "post"})
    result = run(screen=screen, topic=topic)
    assert list(result["held"]) == [(2,), (3,)]
    assert list(result["digest"]) == [(1, "post")]
    assert (len(screen.calls), len(topic.calls)) == (2, 1)


def test_kinship(run):
    result = run(
        person=lambda story: ["Rosa", "Felix", "Mina", "Lea"],
        family=lambda story: [("Rosa", "Felix"), ("Felix", "Mina"), ("Felix", "Lea"), ("Felix", "Nobody")],
    )
    assert list(result["grandparent"]) == [("Rosa", "Lea"), ("Rosa", "Mina")]
    assert list(result["sibling"]) == [("Lea", "Mina"), ("Mina", "Lea")]


def test_tickets(run):
    uncertain_answer = {"DELIVERY": 0.45, "REFUND": 0.55}
    careful = FakeModel({}, default="DELIVERY")
    result = run(quick=FakeModel({"password": "LOGIN", "courier": uncertain_answer}, default="REFUND"), careful=careful)
    assert list(result["route"]) == [(1, "billing"), (2, "manager"), (3, "accounts"), (4, "shipping")]
    assert list_inputs(careful) == [("The courier left nothing at my door.",)]


def test_prompt_accuracy(run):
    result = run(guess=FakeModel({"fromage": "French"}, default="German"))
    assert list(result["accuracy"]) == [(0.75,)]
    assert list(result["mistake"]) == [("ventana", "Spanish", "German")]


# Extraction plus rules


def test_dates(run):
    models = {
        "given": {
            "concert": ("2024-03-01", "TOMORROW"),
            "October": ("2031-10-30", "YESTERDAY"),
            "wed": ("2001-05-06", "EARLIER"),
        },
        "passed": {"wed": "2 years"},
        "wanted": {"week": ("1 week", "LATER"), "month": ("1 month", "AGO")},
    }
    assert list(run(**models)["answer"]) == [
        (1, datetime(2024, 3, 7, tzinfo=UTC)),
        (2, datetime(2031, 9, 30, tzinfo=UTC)),
    ]
    facts = {"puzzle": [(1, "They wed two years ago, on May 6, 2001.", "And in a week?")]}
    assert list(run(facts, **models)["answer"]) == [(1, datetime(2003, 5, 13, tzinfo=UTC))]


def test_shuffled_objects(run):
    result = run(
        kind=lambda sentence: "swap" if "swap" in sentence else "list",
        starts=lambda sentence: re.findall(r"(\w+) has a (\w+)", sentence),
        swaps=lambda sentence: re.search(r"(\w+) and (\w+)", sentence).groups(),
    )
    assert list(result["answer"]) == [(1, "flute")]


def test_school_sums(run):
    result = run(plan=lambda problem: "[rolls] = 17 * 24\n[rolls left] = [rolls] - $359\n[so] = 49 rolls")
    assert list(result["answer"]) == [(1, 49.0)]
    assert list(run(plan=lambda problem: "[rolls] = 17 * 24\n[left] = [rolls] - [sold]")["answer"]) == []
    assert list(run(plan=lambda problem: "[x] = __import__('os').getpid()")["answer"]) == []


# Search


def test_embed(run):
    closest = run(vector=create_topic_embedder("money|refund", "log in|password", "abroad|countries"))["closest"]
    best = {question: answer.split()[0] for question, answer, cosine in closest if cosine > 0.9}
    assert best == {
        "When do I get my money back?": "Refunds",
        "I cannot log in": "Choose",
        "Do you ship abroad?": "Parcels",
    }
    assert len(closest) == 6


def test_cross_encoder(run):
    [(best,)] = run(relevance=lambda question, passage: float("weeks" in passage))["best"]
    assert "six weeks" in best


def test_roberta_encoder(run):
    alike = run(state=create_topic_embedder("cat|kitten", "rates"))["alike"].probabilities()
    assert list(alike.values()) == approx([0.5, 1], abs=0.01)


def test_gpt_encoder(run):
    belongs = run(vector=create_topic_embedder("baking|rolling", "garden|rake", "stationery|stapler"))["belongs"]
    assert list(belongs) == [("rake", "garden tools"), ("rolling pin", "baking"), ("stapler", "stationery")]


def test_gemini_encoder(run):
    assert list(run(vector=create_topic_embedder("crashes|quits", "invoice"))["twins"]) == [(1, 3, approx(1))]


def test_board_games(run):
    result = run(
        vector=create_topic_embedder("Saltmarsh", "Lantern"),
        relevance=lambda question, passage: float(question.split()[2] in passage and "in 20" in passage),
        published=lambda passage, game: int(re.search(r"20\d\d", passage)[0]),
    )
    assert list(result["year"]) == [("Lantern Road", 2004), ("Saltmarsh", 2011)]
    assert list(result["newer"]) == [("Saltmarsh", "Lantern Road")]


def test_catalogues(run):
    assert list(run()["matched"]) == [(1, 13), (2, 12), (3, 11)]


# Names and speech


def test_ner(run):
    entities = {"Ingrid": [("Ingrid", "PER", 0.9), ("Tromsø", "LOC", 0.5)], "Tomás": [("Lisbon", "LOC", 0.9)]}
    linked = run(mention=lambda text: entities[text.split()[0]])["linked"]
    assert linked.probabilities() == approx({("Ingrid", "Tromsø"): 0.45})


def test_transcribe(run):
    result = run(said=lambda path: "There is a Leak." if "boiler" in str(path) else "Call me.")
    assert list(result["urgent"]) == [("voicemail/boiler.mp3",)]


# Images


def test_cat_or_dog(run):
    labels = run(classify=FakeModel({"retriever": {"dog": 0.8, "cat": 0.2}}, default="cat"))["cat_or_dog"]
    assert labels.probabilities()["pictures/retriever.jpg", "dog"] == approx(0.8)


def test_vegetables(run):
    labels = {"1": "corn", "2": {"garlic": 0.6, "onion": 0.4}, "3": {"carrot": 0.7, "tomato": 0.3}}
    tally = run(shows=FakeModel(labels, default="radish"))["tally"].probabilities()
    assert tally == approx(
        {("bulb", 1): 1, ("fruit", 0): 0.7, ("grain", 1): 1, ("root", 4): 0.7, ("underground", 5): 0.7}
    )


def test_plip(run):
    assert len(run(stain={"tissue": "hematoxylin and eosin"})["review"]) == 0
    assert len(run(stain={"tissue": {"hematoxylin and eosin": 0.6, "immunohistochemistry": 0.4}})["review"]) == 1


def test_photo_search(run):
    vector = create_topic_embedder("drink|coffee", "dog|retriever", "cells|tissue")
    matches = run(of_text=vector, of_image=lambda image: vector(Path(image.path).name))["found"]
    assert [Path(path).stem for _, path in matches] == ["retriever", "coffee", "tissue"]


def test_photo_report(run):
    labels = {"tabby": "cat", "retriever": {"dog": 0.75, "person": 0.25}}
    pets = run(shows=FakeModel(labels, default="drink"))["pets"].probabilities()
    assert {count: p for (count,), p in pets.items() if p} == approx({1: 0.25, 2: 0.75})


def test_owl_vit(run):
    detections = [(0.5, 0, 0, 9, 9, "a cup"), (0.5, 50, 50, 9, 9, "a cup")]
    shows = run(find=lambda image, *queries: detections if "coffee" in str(image.path) else [])["shows"]
    assert shows.probabilities() == approx({("pictures/coffee.jpg", "a cup"): 0.75})


def test_picture_question(run):
    detections = [
        (0.6, 100, 50, 80, 80, "a woman"),
        (0.4, 300, 60, 40, 90, "a camera"),
        (0.2, 0, 60, 40, 90, "a camera"),
    ]
    assert list(run(find=lambda *arguments: detections)["answer"]) == [("a camera", "right of", "a woman")]


def test_face_detection(run):
    people = run(faces=lambda *arguments: [(0.9, 10, 10, 50, 50), (0.8, 300, 10, 50, 50)])["people"]
    assert people.probabilities() == approx({(0,): 0.02, (1,): 0.26, (2,): 0.72})


def test_blur_faces(run):
    run(detect=lambda *arguments: [(0.9, 100, 100, 60, 60), (0.8, 330, 80, 90, 90), (0.6, 20, 20, 40, 40)])
    before, after = (np.asarray(Image.open(path)) for path in (PROGRAMS / "pictures/portraits.jpg", "blurred.png"))
    changed = (before != after).any(axis=2)
    assert changed[100:160, 100:160].mean() > 0.5 and changed[20:60, 20:60].any()
    assert not changed[:, 256:].any()


def test_segment_anything(run):
    [(path, area)] = run(cut_out=lambda *arguments: [(0.9, 136, 12, 196, 232)])["saved"]
    pixels = np.asarray(Image.open(path))
    coloured = pixels[..., 0] != pixels[..., 2]
    assert area == 196 * 232
    assert coloured[12:244, 136:332].any() and not coloured[:, :136].any()


def test_vilt(run):
    answers = run(ask=lambda image, question: {"yes": 0.9, "no": 0.01} if "spoon" in question else "coffee")
    assert list(answers["answer"]) == [("Is there a spoon?", "yes"), ("What is in the cup?", "coffee")]


def test_stable_diffusion(run):
    saved = run(paint=lambda prompt: Image.new("RGB", (8, 8), "white" if "winter" in prompt else "red"))["saved"]
    colours = {season: Image.open(path).getpixel((0, 0)) for season, path in saved}
    assert colours == {"autumn": (255, 0, 0), "winter": (255, 255, 255)}
