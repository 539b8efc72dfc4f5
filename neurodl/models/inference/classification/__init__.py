"""A small calibrated classifier over arrays, which knows nothing of programs or models.

featurizer, features = Featurizer.fit_transform([embeddings, texts, numbers])
fit = fit_classifier(features, featurizer.block_sizes, labels, label_count)
probabilities, novelty = KernelClassifier(fit, features).predict_probabilities(featurizer.transform_blocks(blocks))
"""

from neurodl.models.inference.classification.features import Block, Featurizer, find_nearest_rows
from neurodl.models.inference.classification.kernel_ridge import ClassifierFit, KernelClassifier, fit_classifier

__all__ = ["Block", "ClassifierFit", "Featurizer", "KernelClassifier", "find_nearest_rows", "fit_classifier"]
