"""The contestants of `benchmarks.models.language_models gpu`, and their model, which has random weights.

Each contestant runs in its own process, as `python -m benchmarks.workloads.gpu_language CONTESTANT JOB_FILE`. It warms
up on a few rows, and prints the seconds that the other rows took, with their answers.
"""

import copy
import inspect
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

WARM_UP_ROW_COUNT = 8
VOCABULARY_SIZE = 49_152
# The shapes of the SmolLM2 models: width, width of the MLP, layers, heads, and heads of keys and values.
SHAPES = {"135M": (576, 1536, 30, 9, 3), "360M": (960, 2560, 32, 15, 5), "1.7B": (2048, 8192, 24, 32, 32)}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{{ '<start>assistant\n' if add_generation_prompt }}"
)

type _Answerer = Callable[[Sequence[str]], list[Any]]


def save_random_model(directory: Path, shape: str, text: str, device: str) -> None:
    """The tokenizer has a token for each word of `text`, and the words `w0`, `w1` and so on for the other ids."""
    import tokenizers
    import torch
    import transformers

    splitter = tokenizers.pre_tokenizers.Whitespace()
    words = dict.fromkeys(["<unknown>", "<start>", "<end>", *(word for word, _ in splitter.pre_tokenize_str(text))])
    tokens = [*words, *(f"w{number}" for number in range(VOCABULARY_SIZE - len(words)))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    backend.pre_tokenizer = splitter
    backend.add_special_tokens(["<start>", "<end>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(directory)
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes: dict[str, Any] = dict(zip(names, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, max_position_embeddings=8192, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def create_neurodl_answerer(job: dict[str, Any]) -> _Answerer:
    import neurodl

    program = neurodl.compile(job["source"], model=job["model"], device=job["device"], cache=job["cache"])

    def answer_rows(texts: Sequence[str]) -> list[Any]:
        labels = dict(program.run({"review": texts})["out"])
        return list(map(labels.get, texts))

    return answer_rows


def create_torch_answerer(job: dict[str, Any]) -> _Answerer:
    """Computes the shared prefix once, sorts the rows by length, and runs padded batches in half precision."""
    import torch
    import transformers

    device, size = job["device"], job["batch_size"]
    # cuDNN's attention compiles a kernel for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    network = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype).to(device).eval()
    cache_name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    prefix = torch.tensor([job["prefix"]], device=device)
    choice_tokens = [tokenizer.convert_tokens_to_ids([label, label.title()]) for label in job["choices"]]

    def answer_batch(texts: Sequence[str], prefix_cache: Any) -> list[Any]:
        batch = tokenizer([text + job["suffix"] for text in texts], padding=True, return_tensors="pt").to(device)
        tokens, mask = batch.input_ids, torch.nn.functional.pad(batch.attention_mask, (prefix.shape[1], 0), value=1)
        cache, generated = copy.deepcopy(prefix_cache), []
        cache.batch_repeat_interleave(len(texts))
        for _ in range(job["token_count"]):
            positions = (mask.cumsum(1) - 1)[:, -tokens.shape[1] :]
            output = network(tokens, mask, positions, logits_to_keep=1, **{cache_name: cache})
            tokens, mask = output.logits.argmax(2), torch.nn.functional.pad(mask, (0, 1), value=1)
            generated.append(tokens)
        if not choice_tokens:
            return tokenizer.batch_decode(torch.cat(generated, 1))
        indices = output.logits[:, -1].float()[:, torch.tensor(choice_tokens)].logsumexp(2).argmax(1)
        return [job["choices"][index] for index in indices.tolist()]

    @torch.inference_mode()
    def answer_rows(texts: Sequence[str]) -> list[Any]:
        prefix_cache = network(prefix, use_cache=True, logits_to_keep=1)[cache_name]
        ordered, answers = sorted(texts, key=len), {}
        for batch in (ordered[start : start + size] for start in range(0, len(ordered), size)):
            answers.update(zip(batch, answer_batch(batch, prefix_cache), strict=True))
        return list(map(answers.get, texts))

    return answer_rows


def main() -> None:
    job = json.loads(Path(sys.argv[2]).read_text())
    answer_rows = {"neurodl": create_neurodl_answerer, "torch": create_torch_answerer}[sys.argv[1]](job)
    answer_rows(job["texts"][:WARM_UP_ROW_COUNT])
    start_time = time.perf_counter()
    answers = answer_rows(job["texts"][WARM_UP_ROW_COUNT:])
    print(json.dumps({"seconds": time.perf_counter() - start_time, "answers": answers}))


if __name__ == "__main__":
    main()
