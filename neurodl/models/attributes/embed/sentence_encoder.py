"""A text encoder with the pooling, dense and normalization modules of a Sentence Transformers checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from neurodl.models.inference.checkpoints import TextModel, load_config, load_pretrained
from neurodl.models.inference.precision.selection import Target

_POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1),
    "mean": lambda states, mask: (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True),
    "lasttoken": lambda states, mask: states[torch.arange(len(states)), mask.sum(dim=1) - 1],
}
_ACTIVATIONS = {"Identity": torch.nn.Identity, "Tanh": torch.nn.Tanh}


class _Normalize(torch.nn.Module):
    def forward(self, vectors: Any) -> Any:
        return torch.nn.functional.normalize(vectors)


class SentenceEncoder(TextModel):
    """A checkpoint without `modules.json` uses mean pooling."""

    def __init__(self, directory: Path, target: Target) -> None:
        class_name = "AutoModelForTextEncoding" if load_config(directory).model_type.endswith("t5") else "AutoModel"
        super().__init__(load_pretrained(class_name, directory, target, "embed texts", "pooler."), directory)
        self._poolings = [_POOLINGS["mean"]]
        self._head = torch.nn.Sequential()
        modules_path = directory / "modules.json"
        for module in json.loads(modules_path.read_bytes()) if modules_path.exists() else ():
            name, module_directory = module["type"].rpartition(".")[2], directory / Path(module["path"]).name
            if name == "Pooling":
                self._poolings = _read_poolings(json.loads((module_directory / "config.json").read_bytes()))
            elif name == "Dense":
                self._head.extend(_load_dense_layer(module_directory))
            elif name == "Normalize":
                self._head.append(_Normalize())
            elif name != "Transformer":
                raise ValueError(f"its module {name} is not supported")
        settings_path = directory / "sentence_bert_config.json"
        self.lowercases_input = settings_path.exists() and json.loads(settings_path.read_bytes()).get("do_lower_case")
        self._head.to(self.model.device)

    def pool_states(self, states: Any, mask: Any, last_token: bool) -> Any:
        if last_token:
            return _POOLINGS["lasttoken"](states, mask)
        return self._head(torch.cat([pooling(states, mask) for pooling in self._poolings], dim=1))


def _read_poolings(config: dict[str, Any]) -> list[Callable[[Any, Any], Any]]:
    """A newer checkpoint lists its pooling modes by name, and an older one has a flag for each mode."""
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key in sorted(config)
        if key.startswith("pooling_mode_") and config[key]
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= _POOLINGS.keys():
        raise ValueError(f"its pooling {modes} is not supported")
    return [_POOLINGS[mode] for mode in modes]


def _load_dense_layer(module_directory: Path) -> list[Any]:
    config = json.loads((module_directory / "config.json").read_bytes())
    activation = config["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its activation {activation} is not supported")
    if config.get("use_residual"):
        raise ValueError("its residual layers are not supported")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    weights = load_file(module_directory / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return [linear, _ACTIVATIONS[activation]()]
