"""Times `@embed` on 10,000 texts, against a transformers loop over batches of texts with similar token counts.

The loop runs in float32 on a CPU, and in float16 on a GPU. The texts are the questions of banking77 under `--data`, or
else seeded sentences of similar lengths. A text's label is that of the nearest class centroid.

python -m benchmarks.models.embed --data DIRECTORY
python -m benchmarks.models.embed --device cuda --random-weights --batch-sizes 256 1024
"""

import argparse
import csv
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet

from benchmarks.timing import NEURODL, PYTHON, print_header, print_row, time_process
from neurodl.models import hub
from neurodl.models.attributes.embed.tasks import TextEmbeddingTask
from neurodl.runtime.reporting.progress import Progress

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
# The shape of that model.
CONFIG = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
WORDS = re.findall(r"\w+", "my card was not the a charged twice why is transfer pending how do i top up fee cash")

PROGRAM = """
@embed type $vector(String) -> Tensor
@file("texts.csv") type text(id: i32, text: String)
rel out(id, $vector(t)) = text(id, t)
query out
"""
BASELINE_SCRIPT = """
import csv, itertools, sys, numpy, torch, transformers

name, device, batch_size = sys.argv[1], sys.argv[2], int(sys.argv[3])
texts = [row["text"] for row in csv.DictReader(open("texts.csv", newline="", encoding="utf-8"))]
dtype = torch.float32 if device == "cpu" else torch.float16
model = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
order = numpy.argsort([len(tokens) for tokens in tokenizer(texts).input_ids])
vectors = numpy.empty((len(texts), model.config.hidden_size), "f4")
with torch.inference_mode():
    for indices in map(list, itertools.batched(order, batch_size)):
        batch = tokenizer([texts[index] for index in indices], padding=True, return_tensors="pt").to(device)
        sums = (model(**batch).last_hidden_state.float() * batch.attention_mask[..., None]).sum(1)
        vectors[indices] = torch.nn.functional.normalize(sums).cpu().numpy()
numpy.save("expected.npy", vectors)
"""


def save_random_model(directory: Path) -> Path:
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    transformers.BertModel(transformers.BertConfig(**CONFIG)).save_pretrained(directory)
    return directory


def read_labelled_texts(data_directory: Path | None, count: int) -> dict[str, str]:
    rng = random.Random(0)
    if data_directory:
        with (data_directory / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
            rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
        return dict(rng.sample(rows, min(count, len(rows))))
    sentences = (rng.choices(WORDS, k=5 + min(int(rng.expovariate(1 / 9)), 90)) for _ in range(count))
    return {" ".join(words): words[0] for words in sentences}


def print_agreement(actual: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> None:
    def find_nearest_centroids(vectors: np.ndarray) -> np.ndarray:
        centroids = np.array([vectors[labels == label].sum(0) for label in np.unique(labels)])
        return (vectors @ centroids.T / np.linalg.norm(centroids, axis=1)).argmax(1)

    similarities = (actual * expected).sum(1)
    agreement = np.mean(find_nearest_centroids(actual) == find_nearest_centroids(expected))
    print(f"\nThe cosine similarity to the loop's vector is {similarities.mean():.4f} on average,", end=" ")
    print(f"and at least {similarities.min():.4f}. The same top label on {agreement:.1%} of the texts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory that holds banking77/")
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--model", default=REPOSITORY, help="a model with mean pooling")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128], help="those that the loop tries")
    parser.add_argument("--random-weights", action="store_true", help="download no model")
    arguments = parser.parse_args()
    label_by_text = read_labelled_texts(arguments.data, arguments.texts)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.random_weights:
            model = save_random_model(directory / "model")
        else:
            task = TextEmbeddingTask()
            model = hub.fetch_model(arguments.model, Progress(quiet=False), task.weights, task.required_patterns)
        with (directory / "texts.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(label_by_text)])
        (directory / "program.ndl").write_text(PROGRAM)
        command = [NEURODL, "run", "program.ndl", "--model", f"vector={model}", "--device", arguments.device]
        # This run stores the converted weights, and brings the model's files into the page cache for both sides.
        time_process([*command, "--no-cache", "--sample", "text=1"], cwd=directory)
        baseline_command = [PYTHON, "-c", BASELINE_SCRIPT, model, arguments.device]
        timings = {
            f"transformers, batches of {size}": time_process([*baseline_command, str(size)], cwd=directory)
            for size in arguments.batch_sizes
        }
        baseline = min(timings.values())
        for title in "neurodl, empty cache", "neurodl, warm cache":
            timings[title] = time_process([*command, "--cache", "cache", "--output", "out.parquet"], cwd=directory)
        indices, vectors = pyarrow.parquet.read_table(directory / "out.parquet").columns
        actual = np.array(vectors.to_pylist())[np.argsort(indices.to_numpy())]
        expected = np.load(directory / "expected.npy")

    print_header(f"{len(label_by_text):,} texts", "seconds", "MB", "times as fast as the best loop")
    for title, timing in timings.items():
        print_row(title, timing.seconds, round(timing.megabytes), baseline.seconds / timing.seconds)
    print_agreement(actual, expected, np.array(list(label_by_text.values())))


if __name__ == "__main__":
    main()
