"""A plugin that was written for release 0.2.0 still runs. Do not update `PLUGIN_SOURCE` to newer names."""

import os

PLUGIN_SOURCE = """
import numpy as np
from neurodl.foreign.attribute import Rejected
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.gateway import Backend, Gateway, Questions, Reply

class Reverser(Backend):
    name = "example:reverser"

    def answer(self, task, inputs):
        return [Reply(text[::-1]) for text in inputs]

def reverse_texts(site, codes):
    texts = site.run.pool.to_constants(codes, site.types[0])
    questions = Questions(
        predicate="reversed", span=site.span, task=("reverse", 1), inputs=texts, describe=str, answer_type=str
    )
    answers = site.run.service(Gateway).ask(Reverser(), questions).answers
    return Answers(np.arange(len(texts)), [site.run.pool.from_constants(answers, site.types[1])])

def reverse(declaration):
    [header] = declaration.headers
    if len(header.columns) != 2:
        raise Rejected("it needs two columns")
    return [Predicate(header.name, tuple(column.type for column in header.columns), (True, False), reverse_texts)]
"""


def test_attribute_plugin_with_a_backend(cli, tmp_path):
    (tmp_path / "example_plugin.py").write_text(PLUGIN_SOURCE)
    (metadata_directory := tmp_path / "example_plugin-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: example-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[neurodl.attributes]\nreverse = example_plugin:reverse\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    source = '@reverse type reversed(bound String, String)\nrel out(x) = reversed("abc", x)\nquery out'
    assert cli("run", "-", stdin=source, env=env).stdout == 'out: {("cba")}\n'
    assert "it needs two columns" in cli("check", "-", stdin="@reverse type reversed(bound String)", env=env).stderr
