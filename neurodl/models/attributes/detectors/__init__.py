"""`@owl_vit`, `@face_detection` and `@segment_anything`: predicates with one tuple per detection in an image."""

from collections.abc import Sequence
from typing import Any

from neurodl.foreign.attribute import Declaration, Rejected
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes import declarations
from neurodl.models.attributes.detectors.detections import DetectionTask
from neurodl.models.attributes.detectors.object_detection import MIN_SCORE, FaceDetectionTask, ObjectDetectionTask
from neurodl.models.attributes.detectors.output_fields import BOX_FIELDS, DetectionSelection, get_field_type
from neurodl.models.attributes.detectors.segmentation import SegmentationTask
from neurodl.runtime.option_table import BOOLEAN, PROBABILITY, OptionType, integer_range, is_list, is_name
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

DEFAULT_DETECTOR = "google/owlvit-base-patch32"
DEFAULT_SEGMENTER = "facebook/sam-vit-base"

_COUNT = integer_range(0, 2**32 - 1)
_FACTOR = OptionType(lambda value: type(value) in (int, float) and 0 < value <= 1e6, "a number above 0")
_NAMES = OptionType(lambda value: is_list(value) and all(map(is_name, value)), "a list of strings, none of them empty")
_COMMON_OPTIONS = {"output_fields": _NAMES, "limit": _COUNT, "dump_image": BOOLEAN, "decide": BOOLEAN}
_OWL_OPTIONS = _COMMON_OPTIONS | {
    "object_queries": _NAMES,
    "score_threshold": PROBABILITY,
    "score_multiplier": _FACTOR,
    "input_obj_count": BOOLEAN,
    "expand_crop_region": _COUNT,
    "flatten_probability": BOOLEAN,
}
_FACE_OPTIONS = _COMMON_OPTIONS | {"enlarge_face_factor": _FACTOR}
_SAM_OPTIONS = _COMMON_OPTIONS | {
    "prompt_bb": BOOLEAN,
    "iou_threshold": PROBABILITY,
    "area_threshold": _COUNT,
    "expand_crop_region": _COUNT,
    "flatten_prob": BOOLEAN,
    "points_per_side": integer_range(1, 64),
}


def owl_vit(declaration: Declaration) -> list[Predicate]:
    options = declarations.parse_model_options(declaration, _OWL_OPTIONS, "object_queries")
    options = {"output_fields": ["class"], "score_threshold": 0.1, **options}
    fixed_queries = options.get("object_queries")
    if fixed_queries is not None and not fixed_queries:
        raise Rejected("`object_queries` is empty")

    def build_input(call_site: CallSite, image: Tensor, *other_values: Any) -> tuple[Tensor, list[str]] | None:
        queries = sorted({name.strip() for name in fixed_queries or other_values[0].split(";")} - {""})
        return (image, queries) if queries else None

    inputs = {} if fixed_queries else {"queries": Type.STRING}
    inputs |= {"count": Type.U32} if options.get("input_obj_count") else {}
    fields = (*BOX_FIELDS, "bbox-center-x", "bbox-center-y", "area", "class", "cropped-image")
    task = ObjectDetectionTask(min_score=min(options["score_threshold"], MIN_SCORE))
    return _declare_detector(declaration, options, task, inputs, fields, build_input=build_input)


def face_detection(declaration: Declaration) -> list[Predicate]:
    options = declarations.parse_model_options(declaration, _FACE_OPTIONS, "output_fields")
    options = {"score_threshold": 0.5, "enlarge_face_factor": 1.5, **options}
    return _declare_detector(declaration, options, FaceDetectionTask(), {}, (*BOX_FIELDS, "cropped-image"))


def segment_anything(declaration: Declaration) -> list[Predicate]:
    options = declarations.parse_model_options(declaration, _SAM_OPTIONS, "output_fields")
    if options.get("prompt_bb"):
        options.pop("area_threshold", None)
        task, inputs, fields = SegmentationTask(), dict.fromkeys("xywh", Type.U32), ["mask", "area"]
    else:
        task, inputs = SegmentationTask(options.get("iou_threshold", 0.88), options.get("points_per_side", 16)), {}
        fields = [*BOX_FIELDS, "bbox-x-center", "bbox-y-center", "area"]
        fields += ["mask", "cropped-mask", "cropped-image", "masked-cropped-image"]
    return _declare_detector(declaration, options, task, inputs, fields, build_input=lambda call_site, *row: row)


def _declare_detector(
    declaration: Declaration,
    options: dict[str, Any],
    task: DetectionTask,
    inputs: dict[str, Type],
    available_fields: Sequence[str],
    **predictor_fields: Any,
) -> list[Predicate]:
    """`inputs` are the bound columns after the image."""
    selection = DetectionSelection(**{name: options[name] for name in options.keys() & DetectionSelection._fields})
    for field in selection.output_fields:
        if field not in available_fields:
            raise Rejected(f"there is no output field {field!r} here", f"choose from {', '.join(available_fields)}")
    outputs = [(field.replace("-", "_"), get_field_type(field)) for field in selection.output_fields]
    default_model = DEFAULT_SEGMENTER if isinstance(task, SegmentationTask) else DEFAULT_DETECTOR
    return declarations.build_task_predicates(
        declarations.check_relation_header(declaration, {"img": Type.TENSOR, **inputs}, [("id", Type.U32), *outputs]),
        declarations.build_client(declaration, options, default_model),
        task,
        options | {"decide": any(map(options.get, ("decide", "flatten_probability", "flatten_prob")))},
        build_outcomes=selection.iter_outcomes,
        identity_suffix=selection.score_multiplier,
        **predictor_fields,
    )
