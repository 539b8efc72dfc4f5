"""Loads modules that version 0.2.0 pickled whole, as `torch.save(module)` does.

A pickle names each class by its import path, so importing this module registers the paths of 0.2.0 as aliases. A
learner's model objects are not migrated: the learner loads its base model again, and then gets its saved weights.
"""

from typing import Any

import torch

import neurodl.nn.inputs  # noqa: F401 (`register_aliases` needs it to be imported)
from neurodl.api.data.legacy_pickles import register_aliases
from neurodl.api.jobs.job import Job
from neurodl.nn import tags
from neurodl.nn.adapters.language import Lora, SoftPrompt
from neurodl.nn.adapters.learner import Learner, attach_learners
from neurodl.nn.adapters.vision import LinearHead


class SavedState(torch.nn.Module):
    """Accepts the pickled state of any class that no longer exists, and gives access to its parameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _SavedTags(tags.LearnedTags):
    """`LearnedTags` that is unpickled from the attribute names of 0.2.0."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._groups = state["_choices"]
        self.register_buffer("_group_ids", self._owners, persistent=False)
        self.register_buffer("_share_counts", self._sharers, persistent=False)


def restore_learner(saved: SavedState, job: Job) -> Learner:
    """Return a learner with the configuration and the weights of `saved`, attached to its predicate in `job`."""
    learner: Learner = LinearHead()
    if hasattr(saved, "network"):
        learner = Lora(**saved._options) if hasattr(saved, "_options") else SoftPrompt(saved._tokens, saved._text)
    [learner] = attach_learners({saved.predicate: learner}, job)
    learner.load_state_dict(saved.state_dict(keep_vars=True), assign=True)
    return learner


_REMOVED_CLASSES = """
    nn.language.Lora nn.language.SoftPrompt nn.vision.LinearHead models.clip.classifier.Classifier
    models.language.asking.Asker models.language.form.Form models.language.templates.Template
    models.language.questions.Blank models.language.questions.Example models.language.questions.Question
    models.language.local.model.Model models.language.local.model.SoftEmbedding models.language.local.scoring.Choices
    models.language.local.scoring.Node models.language.local.vocabulary.Vocabulary
"""
register_aliases(dict.fromkeys(_REMOVED_CLASSES.split(), "nn.legacy_pickles.SavedState"))
register_aliases(
    {
        "nn.arithmetic.Linear": "nn.circuit.arithmetic.LinearArithmetic",
        "nn.arithmetic.Logarithmic": "nn.circuit.arithmetic.LogArithmetic",
        "nn.compiler.Compiler": "nn.grounding.batch_compiler.BatchCompiler",
        "nn.inputs.Layout": "nn.inputs.FactLayout",
        "nn.recent.Recent": "nn.lru_cache.LruCache",
        "nn.tags.Tags": "nn.legacy_pickles._SavedTags",
        "nn.tags._Choice": "nn.tags._TagGroup",
        "syntax.tree.Literal": "compiler.syntax.tree.Literal",
    }
)
