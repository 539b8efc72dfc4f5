"""Open-vocabulary object detection with OWL-ViT or OWLv2, and face detection as a special case of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from neurodl.images import as_image
from neurodl.models.attributes.detectors.detections import Detection, DetectionResult, DetectionTask
from neurodl.models.inference.precision.selection import Target
from neurodl.values.tensor import Tensor

# Below the usual thresholds, so that changing `score_threshold` needs no new model call.
MIN_SCORE = 0.02
_FACE_QUERY = "a human face"
# These queries capture the boxes that would otherwise be classified as human faces.
_DISTRACTOR_QUERIES = ("an animal's face", "a cat", "a dog")
# OWL gives faces low scores. This is its usual threshold, which is rescaled to a probability of 0.5.
_FACE_SCORE_MIDPOINT = 0.1
_NMS_IOU_THRESHOLD = 0.3


class ObjectDetectionTask(DetectionTask, frozen=True, tag="Objects"):
    min_score: float = msgspec.field(default=MIN_SCORE, name="floor")

    cost = 1.0

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.inference.checkpoints import load_config, load_pretrained, load_processor

        if (model_type := load_config(directory).model_type) not in ("owlvit", "owlv2"):
            raise ValueError(f"expected an OWL-ViT or OWLv2 model, got {model_type}")
        processor = load_processor(directory)
        processor.image_processor.do_center_crop = False
        return load_pretrained("AutoModelForZeroShotObjectDetection", directory, target, "find objects"), processor

    def decode_input(self, model_input: tuple[Tensor, Sequence[str]]) -> Any:
        return as_image(model_input[0]).pil(), list(model_input[1])

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[DetectionResult]:
        from neurodl.models.inference.checkpoints import check_token_count

        (network, processor), [(image, queries)] = model, inputs
        limit = network.config.text_config.max_position_embeddings
        for query in queries:
            check_token_count(len(processor.tokenizer(query).input_ids), limit, f"the query {query[:60]!r}")
        batch = {
            **processor.tokenizer(queries, padding="max_length", max_length=limit, return_tensors="pt"),
            **processor.image_processor(image, return_tensors="pt", input_data_format="channels_first"),
        }
        output = network(**{name: tensor.to(network.device) for name, tensor in batch.items()})
        [result] = processor.post_process_grounded_object_detection(output, self.min_score, [image.size[::-1]])
        columns = (result[name].tolist() for name in ("scores", "boxes", "labels"))
        detections = [Detection(score, box, queries[label]) for score, box, label in zip(*columns, strict=True)]
        return [DetectionResult(image.size, detections)]


class FaceDetectionTask(ObjectDetectionTask, frozen=True, tag="Faces"):
    def decode_input(self, model_input: Any) -> Any:
        return super().decode_input((model_input, (_FACE_QUERY, *_DISTRACTOR_QUERIES)))

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[DetectionResult]:
        import torch
        from torchvision.ops import nms

        [result] = super().run_model(model, inputs)
        faces = [detection for detection in result.detections if detection.label == _FACE_QUERY]
        boxes = torch.tensor([face.box for face in faces]).reshape(-1, 4)
        selected_indices = nms(boxes, torch.tensor([face.score for face in faces]), _NMS_IOU_THRESHOLD).tolist()
        detections = [Detection(_rescale_score(faces[index].score), faces[index].box) for index in selected_indices]
        return [DetectionResult(result.image_size, detections)]


def _rescale_score(score: float) -> float:
    """Scale the odds of `score` so that `_FACE_SCORE_MIDPOINT` maps to 0.5."""
    weight = score * (1 - _FACE_SCORE_MIDPOINT)
    return weight / (weight + (1 - score) * _FACE_SCORE_MIDPOINT)
