"""The bundled model attributes, and the backends that run their models.

Each subpackage imports only those after it: `attributes`, `predictors`, `providers`, `inference`, `prompts`, `hub`.
"""
