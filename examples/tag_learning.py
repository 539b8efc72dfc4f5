"""Fit the probabilities of a program's facts and rules to daily observations, in which causes are often missing."""

import random
from collections import Counter

import neurodl.nn

INITIAL_PROGRAM = """\
rel weather = {0.4::"sun"; 0.3::"rain"; 0.3::"snow"}
rel 0.5::roadworks()
rel 0.5::jam() = weather("rain")
rel 0.5::jam() = weather("snow")
rel 0.5::jam() = roadworks()
rel 0.5::late() = jam()
"""


def sample_observation(rng):
    """Return one day's observation as a formula. The fit should recover the probabilities in this function."""
    [weather] = rng.choices(["sun", "rain", "snow"], [0.6, 0.3, 0.1])
    roadworks = rng.random() < 0.2
    jam = rng.random() < {"sun": 0, "rain": 0.4, "snow": 0.9}[weather] or (roadworks and rng.random() < 0.7)
    late = jam and rng.random() < 0.8
    literals = [f'weather("{weather}")', "late()" if late else "not late()"]
    for name, holds in (("roadworks", roadworks), ("jam", jam)):
        if rng.random() < 0.5:
            literals.append(f"{name}()" if holds else f"not {name}()")
    return " and ".join(literals)


def main():
    rng = random.Random(0)
    observations = Counter(sample_observation(rng) for _ in range(20_000))
    print(f"Fitting the tags to {observations.total():,} days, of {len(observations)} kinds", flush=True)
    fitted = neurodl.nn.fit_tags(INITIAL_PROGRAM, observations)
    print(f"Mean log-likelihood {fitted.log_likelihood:.4f}\n\n{fitted.text}")
    print(fitted.program.run(evidence="late()", query="weather"))
    return fitted


if __name__ == "__main__":
    main()
