"""The Jinja environment from which all HTML is rendered.

Every string that a template inserts is truncated, has its control characters made visible, and is HTML-escaped.
Only a `Markup` value is inserted unchanged. Importing this module imports Jinja, so import it only to write HTML.
"""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from neurodl.values.escapes import escape_controls

_MAX_TEXT_LENGTH = 2000


def render_template(name: str, package: str = __package__, /, **context: Any) -> Markup:
    """Render the template `name`, which is looked up in the `templates` directory of `package`, then in this one."""
    return Markup(_create_environment(package).get_template(name).render(context))


def read_asset(name: str) -> Markup:
    """Return a style sheet or script from the `assets` directory."""
    return Markup((Path(__file__).with_name("assets") / name).read_text("utf-8"))


@cache
def _create_environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        finalize=_sanitize_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    # These CSS classes stop a notebook's MathJax from typesetting the text between two dollar signs.
    environment.globals.update(read_asset=read_asset, no_math_classes="tex2jax_ignore mathjax_ignore")
    return environment


def _sanitize_text(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    if len(value) > _MAX_TEXT_LENGTH:
        value = f"{value[:_MAX_TEXT_LENGTH]}… ({len(value) - _MAX_TEXT_LENGTH:,} more characters)"
    return escape_controls(value, keep_layout=True)
