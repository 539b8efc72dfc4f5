"""`Session` invalidates cached strata when a local model changes."""

from neurodl.api.session import Session
from neurodl.errors import Source
from neurodl.gateway import Reply
from neurodl.models.inference.language.backend import LocalLanguageBackend

PROGRAM = '@gpt("{{x}} is {{y}}") type describe(bound x: String, y: String)  rel a(y) = describe("it", y)'


def test_a_session_recomputes_after_a_model_file_is_overwritten(tmp_path, monkeypatch):
    weights_path = tmp_path / "model.safetensors"
    monkeypatch.setattr(LocalLanguageBackend, "batches", lambda self, task, inputs: [range(len(inputs))])
    monkeypatch.setattr(LocalLanguageBackend, "is_streaming", False)
    monkeypatch.setattr(LocalLanguageBackend, "answer", lambda self, task, inputs: [Reply([weights_path.read_text()])])
    session = Session({"model": str(tmp_path)})

    def run_program():
        return list(session.run(session.compile(Source("p.ndl", PROGRAM)).create_job())["a"])

    for weights in "old", "newer":
        weights_path.write_text(weights)
        assert run_program() == [(weights,)] and session.stratum_cache.computed_names == ["a"]
        assert run_program() == [(weights,)] and session.stratum_cache.computed_names == []
