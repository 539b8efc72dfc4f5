"""Programs as differentiable PyTorch modules, for training networks, tags and models through rules."""

from neurodl.nn.adapters.language import Lora, SoftPrompt
from neurodl.nn.adapters.vision import LinearHead
from neurodl.nn.fitting import Fitted, fit_tags
from neurodl.nn.grounding.outputs import Listed
from neurodl.nn.inputs import AnyOf, OneOf, Tagged
from neurodl.nn.module import Module
from neurodl.nn.provenances.registry import PROVENANCES

__all__ = [
    "PROVENANCES",
    "AnyOf",
    "Fitted",
    "LinearHead",
    "Listed",
    "Lora",
    "Module",
    "OneOf",
    "SoftPrompt",
    "Tagged",
    "fit_tags",
]
