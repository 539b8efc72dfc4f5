"""`@transcribe`: speech recognition for audio and video files, with Whisper or a CTC model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.predicate import Predicate
from neurodl.models.attributes.declarations import (
    build_client,
    build_task_predicates,
    check_relation_header,
    parse_model_options,
)
from neurodl.models.attributes.transcribe.recording import SAMPLE_RATE, Recording
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import ModelTask
from neurodl.runtime.option_table import NAME
from neurodl.values.types import Type

DEFAULT_MODEL = "openai/whisper-base"
_WINDOW_SECONDS = 30
# Whisper hallucinates words for silence, so a quieter recording is not sent to the model.
_SILENCE_AMPLITUDE = 1e-3
# Greedy decoding, with the thresholds that the reference implementation uses to detect non-speech.
_DECODING_OPTIONS = {"num_beams": 1, "temperature": 0.0, "no_speech_threshold": 0.6, "logprob_threshold": -1.0}
# The length of the decoder prompt, which specifies the language and the task.
_PROMPT_TOKENS = 4


class TranscriptionTask(ModelTask, frozen=True, tag="Transcription"):
    # If None, the model detects the language.
    language: str | None = None

    answer_type = str
    cost = 5.0
    optional_dependency = ("av", "audio")

    def load_model(self, directory: Path, target: Target) -> Any:
        from transformers import AutomaticSpeechRecognitionPipeline

        from neurodl.models.inference.checkpoints import load_config, load_pretrained, load_processor

        class_name = "AutoModelForSpeechSeq2Seq" if load_config(directory).is_encoder_decoder else "AutoModelForCTC"
        model = load_pretrained(class_name, directory, target, "transcribe speech", unused_layer="masked_spec_embed")
        return AutomaticSpeechRecognitionPipeline(
            model=model,
            feature_extractor=load_processor(directory, "AutoFeatureExtractor"),
            tokenizer=load_processor(directory, "AutoTokenizer"),
            device=model.device,
        )

    def decode_input(self, model_input: Recording) -> np.ndarray:
        return model_input.array

    def run_model(self, model: Any, inputs: list[np.ndarray]) -> Sequence[str]:
        [samples] = inputs
        if np.abs(samples).max(initial=0) < _SILENCE_AMPLITUDE:
            return [""]
        options: dict[str, Any] = {"chunk_length_s": _WINDOW_SECONDS}
        if (config := model.model.config).model_type == "whisper":
            # The pipeline's default token limit would truncate fast speech.
            decoding = _DECODING_OPTIONS | {"max_new_tokens": config.max_target_positions - _PROMPT_TOKENS}
            options = {
                # Whisper uses the timestamps to find the start of the next window.
                "return_timestamps": len(samples) > _WINDOW_SECONDS * SAMPLE_RATE,
                "generate_kwargs": decoding | ({"language": self.language} if self.language else {}),
            }
        return [model({"raw": samples, "sampling_rate": SAMPLE_RATE}, **options)["text"].strip()]


def transcribe(declaration: Declaration) -> list[Predicate]:
    options = parse_model_options(declaration, {"language": NAME})
    header = check_relation_header(declaration, {"path": Type.STRING}, [("text", Type.STRING)])
    client, task = build_client(declaration, options, DEFAULT_MODEL), TranscriptionTask(options.get("language"))
    return build_task_predicates(header, client, task, options | {"decide": True}, build_input=Recording)
