"""Segmentation with SAM: the mask of the object in a box, or of every object under a grid of point prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurodl.errors import DataError
from neurodl.images import as_image
from neurodl.images.storage import encode_png
from neurodl.models.attributes.detectors.detections import Detection, DetectionResult, DetectionTask
from neurodl.models.inference.precision.selection import Target

_POINTS_PER_BATCH = 16
# As in SAM's own mask generator.
_MIN_STABILITY = 0.95
_NMS_IOU_THRESHOLD = 0.7


class _Segmenter:
    def __init__(self, directory: Path, target: Target) -> None:
        from neurodl.models.inference.checkpoints import load_pretrained, load_processor

        self.network = load_pretrained("SamModel", directory, target, "segment images")
        self.processor = load_processor(directory, "AutoImageProcessor")
        self._digest: bytes | None = None

    def encode_image(self, digest: bytes, image: Any) -> None:
        """Compute the image embedding, which dominates the cost, unless the previous input had the same `digest`."""
        if digest != self._digest:
            batch = self.processor(image, return_tensors="pt")
            self._features = self.network.get_image_embeddings(batch.pixel_values.to(self.network.device))
            self._sizes = batch.original_sizes, batch.reshaped_input_sizes
            self._digest = digest

    def predict_masks(self, prompt_type: str, fractions: np.ndarray) -> tuple[Any, Any]:
        """Return low-resolution masks and their scores. `fractions` are points or box corners, from 0 to 1."""
        import torch

        coordinates = torch.from_numpy(fractions).float() * self._sizes[1][0].flip(0)
        prompt = coordinates.reshape(1, -1, 4) if prompt_type == "boxes" else coordinates.reshape(1, -1, 1, 2)
        output = self.network(
            image_embeddings=self._features,
            multimask_output=prompt_type == "points",
            **{f"input_{prompt_type}": prompt.to(self.network.device)},
        )
        return output.pred_masks.flatten(0, 2).cpu(), output.iou_scores.flatten().cpu()

    def to_detection(self, coarse_mask: Any, score: float) -> Detection | None:
        mask = self.processor.post_process_masks([coarse_mask[None, None]], *self._sizes)[0][0, 0].numpy()
        [columns], [rows] = mask.any(axis=0).nonzero(), mask.any(axis=1).nonzero()
        if not len(rows):
            return None
        box = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
        return Detection(min(max(score, 0.0), 1.0), box, "", encode_png(mask), int(mask.sum()))


class SegmentationTask(DetectionTask, frozen=True, tag="Masks"):
    """An input is `(image,)` for the grid, or `(image, x, y, w, h)` for a box."""

    iou_threshold: float = 0.0
    points_per_side: int = 0

    cost = 10.0

    def load_model(self, directory: Path, target: Target) -> Any:
        return _Segmenter(directory, target)

    def get_sort_key(self, model_input: Any) -> bytes:
        return model_input[0].digest

    def decode_input(self, model_input: Any) -> Any:
        tensor, *box = model_input
        image = as_image(tensor).pil()
        if box and not (box[0] < image.width and box[1] < image.height and box[2] and box[3]):
            raise DataError(f"the box contains no pixel of the {image.width} x {image.height} image")
        return tensor.digest, image, box

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[DetectionResult]:
        [(digest, image, box)] = inputs
        model.encode_image(digest, image)
        if box:
            corners = np.reshape(box, (2, 2)).cumsum(axis=0) / image.size
            masks, scores = model.predict_masks("boxes", corners.clip(0, 1))
        else:
            masks, scores = self._segment_grid(model)
        return [DetectionResult(image.size, list(filter(None, map(model.to_detection, masks, scores.tolist()))))]

    def _segment_grid(self, model: _Segmenter) -> tuple[Any, Any]:
        """Filter the masks at low resolution, because upscaling all of them would take longer than the model."""
        import torch
        from torchvision.ops import masks_to_boxes, nms

        steps = (np.arange(self.points_per_side) + 0.5) / self.points_per_side
        points = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
        chunks = []
        for start in range(0, len(points), _POINTS_PER_BATCH):
            masks, scores = model.predict_masks("points", points[start : start + _POINTS_PER_BATCH])
            stability = (masks > 1).sum(dim=(1, 2)) / (masks > -1).sum(dim=(1, 2))
            keep_mask = (scores >= self.iou_threshold) & (stability >= _MIN_STABILITY)
            chunks.append((masks[keep_mask], scores[keep_mask]))
        masks, scores = map(torch.cat, zip(*chunks, strict=True))
        selected_indices = nms(masks_to_boxes(masks > 0), scores, _NMS_IOU_THRESHOLD)
        return masks[selected_indices], scores[selected_indices]
