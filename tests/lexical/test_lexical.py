"""TF-IDF vectors and sparse top-k search, against dense matrices."""

import random

import numpy as np
import pytest

from neurodl.lexical import SparseIndex, TfidfVectorizer, score_pairs, search


def generate_texts(rng, text_count):
    words = ["red", "reds", "wool", "scarf", "kettle", "x-1", "x1", "東京", "京都", "!"]
    return [" ".join(rng.choices(words, k=rng.randrange(4))) for _ in range(text_count)]


@pytest.mark.parametrize(
    ("query", "expected", "distractor"),
    [
        ("CAFE creme", "Café Crème", "cafeteria cream"),
        ("lodz strasse", "Łódź Straße", "lodge strasbourg"),
        ("wh1000xm4", "Sony WH-1000XM4", "Sony WH-1000XM5"),
        ("wh 1000 xm4", "Sony WH1000XM4", "Sony WH2000XB9"),
        ("kettle 1.5l", "kettle 1.5 l", "kettle 15 l"),
        ("ketle", "steel kettle", "steel kit"),
        ("東京の天気", "明日の東京は晴れの天気です", "京都の東にある寺"),
        ("猫", "我的猫很可爱", "我的狗很可爱"),
        ("ｶﾒﾗ", "新型カメラX100", "新型ラジオ"),
        ("อากาศ", "วันนี้อากาศดีมาก", "ฉันชอบกินข้าว"),
        ("서울", "서울에서 살아요", "부산에서 살아요"),
        ("किताब", "मेरी किताब", "मेरा कुतुब"),
    ],
)
def test_features_match_variants_of_a_text(query, expected, distractor):
    vectorizer, documents = TfidfVectorizer.fit_transform([distractor, expected])
    assert SparseIndex(documents).find_top_k(vectorizer.transform_texts([query]), 1)[1].tolist() == [1]


def test_vectors_are_independent_of_order_and_batch():
    texts = generate_texts(random.Random(0), 50)
    vectorizer, vectors = TfidfVectorizer.fit_transform(texts)
    assert np.array_equal(TfidfVectorizer.fit_transform(texts[::-1])[1].toarray()[::-1], vectors.toarray())
    assert np.array_equal(vectorizer.transform_texts(texts[:5]).toarray(), vectors.toarray()[:5])


def test_unknown_features_lower_the_score():
    vectorizer, documents = TfidfVectorizer.fit_transform(["red scarf"])
    rows, _, scores = SparseIndex(documents).find_top_k(
        vectorizer.transform_texts(["red scarf", "red scarf xl", ""]), 3
    )
    assert rows.tolist() == [0, 1]
    assert 1 == scores[0] > scores[1] > 0


@pytest.mark.parametrize("seed", range(40))
def test_top_k_equals_a_stable_sort_of_all_scores(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(search, "BLOCK_SIZE", rng.choice([300, 10_000]))
    vectorizer, documents = TfidfVectorizer.fit_transform(generate_texts(rng, rng.choice([0, 1, 7, 101])))
    queries, k = vectorizer.transform_texts(generate_texts(rng, rng.choice([0, 1, 20]))), rng.choice([0, 1, 3, 200])
    mask = np.random.default_rng(seed).random((queries.shape[0], documents.shape[0])) < 0.8
    scores = (queries.toarray() @ documents.toarray().T).round(9) * mask
    order = np.argsort(-scores, axis=1, stable=True)[:, :k]
    expected = [(row, column) for row, columns in enumerate(order) for column in columns if scores[row, column]]
    rows, columns, actual = SparseIndex(documents).find_top_k(queries, k, mask.__getitem__)
    assert list(zip(rows, columns, strict=True)) == expected
    assert actual == pytest.approx(scores[rows, columns], abs=2e-9)
    assert np.array_equal(actual, score_pairs(queries, documents, rows, columns))
