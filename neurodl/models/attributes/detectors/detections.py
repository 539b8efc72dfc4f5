"""The answer type that the object, face and segment detectors share."""

from typing import Any

from msgspec import Struct

from neurodl.models.inference.task import ModelTask


class Detection(Struct, array_like=True):
    score: float
    # Left, top, right and bottom, in pixels. The box may extend outside the image.
    box: tuple[float, float, float, float]
    label: str = ""
    # A black and white PNG of the image's size, and the number of its white pixels.
    mask: bytes | None = None
    area: int | None = None


class DetectionResult(Struct, array_like=True):
    # None for the answer of a `FakeModel`, whose boxes are then not clipped on the right and bottom.
    image_size: tuple[int, int] | None
    detections: list[Detection]


class DetectionTask(ModelTask, frozen=True):
    answer_type = DetectionResult

    def convert_fake_answer(self, answer: Any) -> DetectionResult:
        """`answer` is a list of `(probability, x, y, w, h)`, each optionally followed by a class."""
        detections = [Detection(score, (x, y, x + w, y + h), *label) for score, x, y, w, h, *label in answer]
        return DetectionResult(None, detections)

    def format_answer(self, answer: DetectionResult) -> str:
        ranked = sorted(answer.detections, key=lambda detection: -detection.score)
        return ", ".join(f"{item.label} {item.score:.4f} at {tuple(map(round, item.box))}".strip() for item in ranked)
