import pytest
import regex

from neurodl.models.inference.language.value_patterns import build_extent_pattern
from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.language_task import OutputField
from neurodl.values.times import parse_duration
from neurodl.values.types import Type


@pytest.mark.parametrize(
    "text", ["0 days", "1 day", "36 hours", "90 minutes", "1.5 seconds", "18 months", "1 year 2 days"]
)
def test_example_duration_matches_reply_pattern(text):
    formatted = prompt_format.format_value(parse_duration(text), OutputField("wait", Type.DURATION))
    assert formatted == text
    assert regex.fullmatch(build_extent_pattern(Type.DURATION), formatted)
