"""The differentiable provenances, whose tags compile to arithmetic circuits."""
