"""Renders proofs and explanations as HTML for reports and notebooks, from the Jinja templates in `templates/`."""

from collections.abc import Callable, Sequence
from typing import Any

from neurodl.explain.model import ExplanationData, ProofData
from neurodl.explain.render import outline


def render_proofs_html(proofs: Sequence[ProofData], thumbnail: Callable[[Any], str]) -> str:
    """Return markup without a style sheet. `thumbnail(value)` returns `Markup` for an image, and otherwise ""."""
    return _render_template("proofs.html", proofs=proofs, thumbnail=thumbnail)


def render_notebook_html(subject: ExplanationData | ProofData) -> str:
    """Return self-contained markup that includes the style sheet."""
    context = {"proofs": [subject]} if isinstance(subject, ProofData) else {"explanation": subject}
    return str(_render_template("notebook.html", thumbnail=lambda value: "", **context))


def _render_template(name: str, **context: Any) -> str:
    # Text output must not pay for importing Jinja.
    from neurodl.io.write.html.templating import render_template

    return render_template(name, __package__, outline=outline, **context)
