"""Converts a detector's result to tuples: filters and ranks the detections, and computes their output fields."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from neurodl.foreign.signatures import CallSite
from neurodl.images import Image, as_image
from neurodl.images.storage import encode_png, save_image
from neurodl.models.attributes.detectors.detections import Detection, DetectionResult
from neurodl.models.predictors.task_predictor import Row
from neurodl.values.types import Type

BOX_FIELDS = ("bbox-x", "bbox-y", "bbox-w", "bbox-h")
_UNLIMITED = 2**32 - 1


def get_field_type(field: str) -> Type:
    if field.endswith(("mask", "image")):
        return Type.TENSOR
    return Type.STRING if field == "class" else Type.U32


class DetectionSelection(NamedTuple):
    """The attribute's options that apply after the model call, so that changing them needs no new call."""

    output_fields: Sequence[str] = ()
    limit: int = _UNLIMITED
    # Whether the last bound column is an additional limit.
    input_obj_count: bool = False
    score_threshold: float = 0.0
    score_multiplier: float = 1.0
    area_threshold: int = 0
    enlarge_face_factor: float = 1.0
    expand_crop_region: int = 0
    dump_image: bool = False

    def iter_outcomes(self, call_site: CallSite, row: Row, result: DetectionResult) -> Iterator[Row]:
        """Yield `(probability, is_kept, id, *fields)` for each detection, in order of descending score."""
        image, size = row[0], result.image_size or (_UNLIMITED, _UNLIMITED)
        load_image = cache(lambda: as_image(image).pil())
        limit = min(self.limit, row[-1]) if self.input_obj_count else self.limit
        fill_value_by_type = {Type.TENSOR: image, Type.STRING: "", Type.U32: 0}
        fill_values, next_id = [fill_value_by_type[get_field_type(field)] for field in self.output_fields], 0
        detections = sorted(result.detections, key=lambda detection: (-detection.score, detection.box))
        for index, detection in enumerate(detections):
            probability = min(detection.score * self.score_multiplier, 1.0)
            is_candidate = next_id < limit and detection.score >= self.score_threshold
            clipped = _ClippedDetection(detection, self, size, load_image) if is_candidate else None
            if not (clipped and clipped.area >= self.area_threshold and min(clipped.w, clipped.h) > 0):
                # An event is identified by its tuple, so each dropped detection needs a distinct id.
                yield probability, False, len(detections) + index, *fill_values
                continue
            if self.dump_image:
                crop = clipped.get_field("cropped-image")
                save_image(call_site, crop, f"crops/{image.digest.hex()[:12]}-{crop.digest.hex()[:12]}.png")
            yield probability, True, next_id, *map(clipped.get_field, self.output_fields)
            next_id += 1


class _ClippedDetection:
    """A detection whose box is scaled, rounded to whole pixels, and clipped to the image of size `size`."""

    def __init__(
        self, detection: Detection, selection: DetectionSelection, size: tuple[int, int], load_image: Callable[[], Any]
    ) -> None:
        self.detection, self._load_image = detection, load_image
        corners = np.reshape(detection.box, (2, 2))
        centre = corners.mean(axis=0)
        corners = np.rint(centre + (corners - centre) * selection.enlarge_face_factor).clip(0, size).astype(np.int64)
        self.x, self.y = corners[0].tolist()
        self.w, self.h = (corners[1] - corners[0]).tolist()
        self.area = self.w * self.h if detection.area is None else detection.area
        margins = np.array([[-1], [1]]) * selection.expand_crop_region
        self._crop_region = tuple((corners + margins).clip(0, size).ravel().tolist())

    def get_field(self, name: str) -> Any:
        match name:
            case "bbox-center-x" | "bbox-x-center":
                return self.x + self.w // 2
            case "bbox-center-y" | "bbox-y-center":
                return self.y + self.h // 2
            case "area":
                return self.area
            case "class":
                return self.detection.label
            case "mask":
                return self._get_mask()
            case "cropped-mask":
                return Image(self._crop_image(self._get_mask().pil()))
            case "cropped-image":
                return Image(self._crop_image(self._load_image()))
            case "masked-cropped-image":
                return Image(self._crop_image(self._load_image()) & self._crop_image(self._get_mask().pil()))
        return (self.x, self.y, self.w, self.h)[BOX_FIELDS.index(name)]

    def _crop_image(self, image: Any) -> np.ndarray:
        return np.asarray(image.crop(self._crop_region))

    def _get_mask(self) -> Image:
        """Return the mask, which stays PNG-compressed until it is used. Without one, the whole box is the mask."""
        if self.detection.mask is not None:
            return Image.from_bytes(self.detection.mask, "a mask")
        mask = np.zeros(self._load_image().size[::-1], dtype=bool)
        mask[self.y : self.y + self.h, self.x : self.x + self.w] = True
        return Image.from_bytes(encode_png(mask), "a mask")
