"""Times `@gpt` against other ways to run a model, as whole processes, and measures its accuracy.

python -m benchmarks.models.language_models NAME... [--data DIRECTORY] [--llama-cpp DIRECTORY]

classify    few-shot labels for film reviews, against llama.cpp's server
generate    a sentence for each review, against llama.cpp's server
accuracy    the default precision against float32, on the reviews and on banking77
mountains   the time and memory of programs/mountains.ndl, uncached
gpu         random weights, against hand-batched torch with a shared prefix
banking77   accuracy and calibration
server      a slow server on loopback, against a loop
warm        a warm cache, against the same join from a CSV
"""

import argparse
import csv
import json
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import neurodl
from benchmarks.timing import NEURODL, PYTHON, Timing, print_header, print_row, time_process
from benchmarks.workloads import gpu_language, llama_server
from neurodl.gateway import Backend, Reply
from neurodl.models import hub
from neurodl.models.inference.language.backend import LocalLanguageBackend
from neurodl.models.prompts.language_task import LanguageTask, PromptRequest
from neurodl.models.prompts.local_format import build_local_turns
from neurodl.models.providers.chat import ChatBackend
from neurodl.runtime.reporting.progress import Progress

MODEL_TEMPLATE = "HuggingFaceTB/SmolLM2-{}-Instruct"
REPOSITORY = Path(__file__).parents[2]
# The rows on which one slot and four slots of llama.cpp's server are compared.
PILOT_ROW_COUNT = 12
MAX_SENTENCE_TOKENS = 64
GPU_SENTENCE_TOKENS = 32

EXAMPLES = [
    ("The staff were kind and the beds were soft.", "positive"),
    ("It broke on the second day and nobody answered my emails.", "negative"),
    ("Cold chips, warm beer and a rude waiter.", "negative"),
    ("I laughed all the way through and would gladly go again.", "positive"),
    ("The plot makes no sense and the acting is wooden.", "negative"),
    ("Quick delivery, fair price, and it works perfectly.", "positive"),
    ("A beautiful story that stayed with me for weeks.", "positive"),
    ("We queued for two hours to see almost nothing.", "negative"),
]
FORMATTED_EXAMPLES = ", ".join(f"({json.dumps(text)}, {json.dumps(label)})" for text, label in EXAMPLES)
CLASSIFY = """
@gpt("Review: {{text}}\\nSentiment: {{answer}}", choices = ["positive", "negative"], examples = [EXAMPLES], OPTIONS)
""".replace("EXAMPLES", FORMATTED_EXAMPLES)
GENERATE = """
@gpt("Review: {{text}}\\n\\nSay in one sentence what the critic thinks of the film.", on_error = "failed", OPTIONS)
"""
REVIEW_RULES = """
type f(bound text: String, free answer: String)
type review(String)
rel out(t, a) = review(t) and f(t, a)
query out
"""

FROM_MODEL = """
@gpt("The weight of {{item}} is {{grams}} grams")
type weight(bound item: String, free grams: i32)
"""
FROM_CSV = '@file("answers.csv") type weight(String, i32)\n'
JOIN = """
@file("rows.csv") type item(String)
rel out(i, g) = item(i) and weight(i, g)
query out
"""
BASELINE_SCRIPT = """
import sys, openai
client = openai.OpenAI()
for line in open("rows.csv").readlines()[: int(sys.argv[1])]:
    client.chat.completions.create(model="slow", messages=[{"role": "user", "content": line}])
"""

BANKING = """
@gpt("Customer: {{text}}\\nIntent: {{intent}}", choices = "intents", examples = "shown",
     header = "You sort the questions of a bank's customers by their intent.")
type intent(bound text: String, free intent: String)
type intents(String), shown(String, String), question(String)
rel out(t, i) = question(t) and intent(t, i)
query out
"""


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def run_program(directory: Path, source: str, *flags: str, repeat: int = 1) -> Timing:
    (directory / "program.ndl").write_text(source)
    return time_process([NEURODL, "run", "program.ndl", "--cache", "cache", *flags], cwd=directory, repeat=repeat)


def build_review_program(attribute: str, options: str = "") -> str:
    return attribute.replace("OPTIONS", options) + REVIEW_RULES


def read_reviews(arguments: argparse.Namespace, row_count: int) -> dict[str, str]:
    """Return a seeded sample of the film reviews, with their sentiments."""
    with (get_data_directory(arguments) / "movies" / "reviews.csv").open(newline="", encoding="utf-8") as file:
        labels = {row["text"].strip(): row["sentiment"].lower() for row in csv.DictReader(file)}
    return dict(random.Random(arguments.seed).sample(list(labels.items()), row_count))


def get_data_directory(arguments: argparse.Namespace) -> Path:
    if not arguments.data:
        raise SystemExit("this benchmark needs --data, a directory with movies/reviews.csv and banking77/")
    return arguments.data


def list_workloads(arguments: argparse.Namespace, default_row_counts: dict[str, int]) -> list[tuple[str, int]]:
    """Return (model, row count) pairs. `default_row_counts` is indexed by the size of a SmolLM2 model."""
    if arguments.model:
        return [(arguments.model, arguments.rows or min(default_row_counts.values()))]
    return [(MODEL_TEMPLATE.format(size), arguments.rows or count) for size, count in default_row_counts.items()]


def encode_prompts(source: str, model: str, texts: Sequence[str]) -> list[list[int]]:
    """Return the tokens of the prompts that `source` sends to the chat model `model`, without running the model."""
    import transformers

    from neurodl.models.inference.language.vocabulary import Vocabulary

    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.fetch_model(model, Progress(quiet=False)))
    vocabulary, prompts = Vocabulary(tokenizer, len(tokenizer), []), []

    def record_prompts(_: object, task: LanguageTask, requests: Sequence[PromptRequest]) -> list[Reply]:
        for request in requests:
            *turns, (role, reply) = build_local_turns(task, request)
            prompts.append(vocabulary.encode_chat([*turns, (role, reply.rstrip(" "))]))
        return [Reply([])] * len(requests)

    with mock.patch.multiple(LocalLanguageBackend, is_streaming=False, batches=Backend.batches, answer=record_prompts):
        program = neurodl.compile(source, model=model, no_cache=True)
        for text in texts:
            program.run({"review": [text]})
    return prompts


def compare_with_llama_cpp(
    directory: Path, arguments: argparse.Namespace, source: str, model: str, texts: Sequence[str], **options: Any
) -> Iterator[tuple[tuple[object, ...], list[str]]]:
    """Run both programs. For each, yield the leading cells of its table row, and its answers."""
    file_source = source.replace("type review", '@file("rows.csv") type review')
    flags = ["--model", model, "--format", "json", "--precision", arguments.precision]
    # Neither conversion of the weights is timed, and both programs find their weights in the page cache.
    write_csv(directory / "rows.csv", [["Good."]])
    run_program(directory, file_source, *flags)
    write_csv(directory / "rows.csv", zip(texts))
    timing = run_program(directory, file_source, *flags)
    answers = dict(row["tuple"] for row in json.loads(timing.output)["out"])
    workload = model.rpartition("/")[2], len(texts)
    yield (*workload, "neurodl", timing.seconds, 1.0, round(timing.megabytes)), [answers.get(t, "") for t in texts]
    if arguments.llama_cpp:
        checkpoint = hub.fetch_model(model, Progress(quiet=False))
        path = llama_server.convert_model(checkpoint, arguments.llama_cpp, arguments.gguf / f"{workload[0]}.gguf")
        prompts = encode_prompts(source, model, texts)

        def estimate_seconds(slot_count: int) -> float:
            # Each slot computes the shared prefix once, so that cost is measured apart from the cost of the rows.
            warm_up = encode_prompts(source, model, [f"Film {number}." for number in range(slot_count)])
            run = llama_server.run_server(path, prompts[:PILOT_ROW_COUNT], slot_count, warm_up, **options)
            return run.warm_up_seconds + (run.seconds - run.warm_up_seconds) * max(len(prompts) / PILOT_ROW_COUNT, 1)

        slot_count = arguments.slots or min((1, 4), key=estimate_seconds)
        run = llama_server.run_server(path, prompts, slot_count, **options)
        name = f"llama-server, slots: {slot_count}"
        yield (*workload, name, run.seconds, run.seconds / timing.seconds, round(run.megabytes)), run.texts


def benchmark_classify(directory: Path, arguments: argparse.Namespace) -> None:
    source = build_review_program(CLASSIFY, "decide = true")
    print_header("classification", "rows", "program", "seconds", "ratio", "MB", "correct")
    for model, row_count in list_workloads(arguments, {"360M": 600, "1.7B": 150}):
        labels = read_reviews(arguments, row_count)
        for cells, answers in compare_with_llama_cpp(directory, arguments, source, model, list(labels), n_predict=1):
            print_row(
                *cells, sum(answer.lower() == label for answer, label in zip(answers, labels.values(), strict=True))
            )


def benchmark_generate(directory: Path, arguments: argparse.Namespace) -> None:
    source = build_review_program(GENERATE, f'stop = ["."], max_tokens = {MAX_SENTENCE_TOKENS}')
    options = {"n_predict": MAX_SENTENCE_TOKENS + 1, "stop": ["."]}
    print_header("generation", "rows", "program", "seconds", "ratio", "MB", "words")
    for model, row_count in list_workloads(arguments, {"360M": 100}):
        texts = list(read_reviews(arguments, row_count))
        for cells, answers in compare_with_llama_cpp(directory, arguments, source, model, texts, **options):
            print_row(*cells, sum(len(answer.split()) for answer in answers))


def benchmark_accuracy(directory: Path, arguments: argparse.Namespace) -> None:
    """The float32 answers are kept in the default cache, so a second run computes only the others."""
    [(model, row_count)] = list_workloads(arguments, {"360M": 100})
    reviews = read_reviews(arguments, row_count)
    tasks = {
        "movies": (build_review_program(CLASSIFY), {"review": list(reviews)}, reviews),
        "banking77": (BANKING, *read_banking_task(arguments, arguments.rows or 40)),
    }
    print_header("data", "rows", "float32 accuracy", "accuracy", "same top choice", "mean difference of probability")
    for name, (source, facts, labels) in tasks.items():
        program = neurodl.compile(source, model=model)
        reference = program.run(facts, precision="float32")["out"].probabilities()
        actual = program.run(facts, precision=arguments.precision, no_cache=True)["out"].probabilities()
        reference_choices, choices = get_top_choices(reference), get_top_choices(actual)
        pairs = (reference_choices, labels), (choices, labels), (choices, reference_choices)
        rates = [np.mean([first[text] == second[text] for text in labels]) for first, second in pairs]
        # The probability of the reference's top choice. A mean over all 77 choices would hide any difference.
        difference = np.mean([abs(actual.get(key, 0) - reference[key]) for key in reference_choices.items()])
        print_row(name, len(labels), *rates, difference)


def get_top_choices(probabilities: dict[Any, float]) -> dict[str, str]:
    return dict(sorted(probabilities, key=probabilities.__getitem__))


def benchmark_mountains(directory: Path, arguments: argparse.Namespace) -> None:
    command = [PYTHON, "-m", "neurodl", "run", str(REPOSITORY / "programs" / "mountains.ndl"), "--no-cache"]
    command += ["--model", arguments.model] if arguments.model else []
    print_header("mountains.ndl", "seconds", "ratio", "MB", "output")
    # The first run may convert the weights, and it fills the page cache.
    timing = time_process(command, cwd=directory, repeat=2)
    print_row("neurodl", timing.seconds, 1.0, round(timing.megabytes), timing.output.strip())
    if arguments.baseline:
        with mock.patch.dict(os.environ, PYTHONPATH=str(arguments.baseline.absolute())):
            baseline = time_process(command, cwd=directory, repeat=2)
        cells = baseline.seconds / timing.seconds, round(baseline.megabytes), baseline.output.strip()
        print_row("baseline", baseline.seconds, *cells)


def benchmark_gpu(directory: Path, arguments: argparse.Namespace) -> None:
    """Random weights end no sentence, so both programs generate a fixed number of tokens, and neurodl fails the row."""
    classify = build_review_program(CLASSIFY, "decide = true")
    generate = build_review_program(GENERATE, f"max_tokens = {GPU_SENTENCE_TOKENS - 1}")
    model, generator = str(directory / "model"), random.Random(arguments.seed)
    text = f"{classify} {generate} user assistant Answer with or Positive Negative : ."
    gpu_language.save_random_model(Path(model), arguments.shape, text, arguments.device)
    instruction = "\n\nSay in one sentence what the critic thinks of the film."
    workloads = [
        ("classifications", classify, 9000, "<end>assistant Sentiment:", ["positive", "negative"], 1),
        ("generations", generate, 1000, f"{instruction}<end>assistant", [], GPU_SENTENCE_TOKENS),
    ]
    print_header("workload", "program", "seconds", "ratio", "seconds after warm-up", "ratio", "same label")
    for name, source, row_count, suffix, choices, token_count in workloads:
        row_count = arguments.rows or row_count
        lengths = (generator.randint(10, 50) for _ in range(row_count + gpu_language.WARM_UP_ROW_COUNT))
        texts = [" ".join(f"w{generator.randrange(40_000)}" for _ in range(length)) for length in lengths]
        first, second = encode_prompts(source, model, ["w1", "w2"])
        prefix = first[: np.not_equal(first, second).argmax()]
        job = {"source": source, "model": model, "device": arguments.device, "cache": str(directory / "cache")}
        job |= {"texts": texts, "prefix": prefix, "suffix": suffix.replace("<end>", "<end><start>")}
        job |= {"choices": choices, "token_count": token_count}
        runs = []
        for size in [0, *arguments.batch_sizes]:
            (path := directory / "job.json").write_text(json.dumps(job | {"batch_size": size}))
            command = [PYTHON, "-m", gpu_language.__name__, "torch" if size else "neurodl", str(path)]
            program = f"torch, batches of {size}" if size else "neurodl"
            try:
                timing = time_process(command, cwd=REPOSITORY)
            except RuntimeError as error:
                if not size or "out of memory" not in str(error):
                    raise
                print_row(f"{row_count:,} {name}", program, "out of memory")
                continue
            runs.append((timing.seconds, output := json.loads(timing.output)))
            seconds, reference = runs[0]
            agreement = np.mean(np.array(output["answers"]) == np.array(reference["answers"])) if choices else ""
            cells = (
                timing.seconds,
                timing.seconds / seconds,
                output["seconds"],
                output["seconds"] / reference["seconds"],
            )
            print_row(f"{row_count:,} {name}", program, *cells, agreement)


class SlowHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.5)
        message = {"role": "assistant", "content": '{"grams": 1}'}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class SlowServer(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serve_slow_model() -> Iterator[None]:
    """Run a loopback server, and point OpenAI clients in this process and its children at it."""
    with SlowServer(("127.0.0.1", 0), SlowHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}/v1"
        with mock.patch.dict(os.environ, OPENAI_BASE_URL=base_url, OPENAI_API_KEY="none"):
            yield
        server.shutdown()


def benchmark_server(directory: Path, arguments: argparse.Namespace) -> None:
    rows = arguments.rows or 1000
    write_csv(directory / "rows.csv", ([f"item {number}"] for number in range(rows)))
    with serve_slow_model():
        neurodl_timing = run_program(directory, FROM_MODEL + JOIN, "--model", "openai:slow")
        # The loop's time is linear in its calls, so it is extrapolated from two short runs.
        one_call_seconds, eleven_call_seconds = (
            time_process([PYTHON, "-c", BASELINE_SCRIPT, calls], cwd=directory).seconds for calls in ("1", "11")
        )
    assert neurodl_timing.output.count(", 1)") == rows
    baseline_seconds = one_call_seconds + (eleven_call_seconds - one_call_seconds) / 10 * (rows - 1)
    print_header(f"{rows:,} calls of 0.5 s", "seconds", "ratio")
    print_row("neurodl", neurodl_timing.seconds, 1.0)
    print_row("a loop, extrapolated from 11 calls", baseline_seconds, baseline_seconds / neurodl_timing.seconds)


@serve_slow_model()
def benchmark_warm(directory: Path, arguments: argparse.Namespace) -> None:
    items = [f"item {number}" for number in range(arguments.rows or 100_000)]
    write_csv(directory / "rows.csv", zip(items))
    write_csv(directory / "answers.csv", ((item, number) for number, item in enumerate(items)))
    (directory / "program.ndl").write_text(FROM_MODEL + JOIN)
    # The server only supplies an address for the cache key. The answers come from this patch, which is much faster.
    with mock.patch.multiple(
        ChatBackend,
        remote=False,
        batch_size=1000,
        answer=lambda _, __, requests: [Reply([int(request.segments[1].split()[4])]) for request in requests],
    ):
        neurodl.load(directory / "program.ndl").run(model="openai:warm", cache=directory / "cache")
    cached = run_program(directory, FROM_MODEL + JOIN, "--model", "openai:warm", "--cached-only", repeat=3)
    joined = run_program(directory, FROM_CSV + JOIN, repeat=3)
    assert cached.output == joined.output
    print_header(f"{len(items):,} answers", "seconds", "ratio")
    print_row("from a CSV", joined.seconds, 1.0)
    print_row("from the cache", cached.seconds, cached.seconds / joined.seconds)


def read_questions(path: Path) -> list[tuple[str, str]]:
    """Return (text, intent) pairs in a seeded order, with spaces for the underscores in each intent."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = {row["text"].strip(): row["category"].lower().replace("_", " ") for row in csv.DictReader(file)}
    return random.Random(0).sample(list(rows.items()), len(rows))


def read_banking_task(arguments: argparse.Namespace, row_count: int) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the facts of `BANKING`, and the correct intent of each question."""
    data_directory = get_data_directory(arguments) / "banking77"
    train = read_questions(data_directory / "train.csv")
    examples = [(text, intent) for intent, text in {intent: text for text, intent in train}.items()]
    labels = dict(read_questions(data_directory / f"{arguments.split}.csv")[:row_count])
    facts = {"intents": [intent for _, intent in examples], "shown": examples[: arguments.examples]}
    return facts | {"question": list(labels)}, labels


def benchmark_banking77(directory: Path, arguments: argparse.Namespace) -> None:
    """Uses the default cache, so an interrupted run resumes. Tune prompts only with `--split train`."""
    [(model, row_count)] = list_workloads(arguments, {"360M": 100})
    facts, expected_labels = read_banking_task(arguments, row_count)
    result = neurodl.compile(BANKING, model=model).run(facts, precision=arguments.precision, quiet=False)
    probabilities = result["out"].probabilities()
    best = {text: (probabilities[text, intent], intent) for text, intent in get_top_choices(probabilities).items()}
    confidence = np.array([best[text][0] for text in expected_labels])
    correct_mask = np.array([best[text][1] == intent for text, intent in expected_labels.items()])
    # Expected calibration error, over ten bins of equal width.
    bins = np.minimum(confidence * 10, 9).astype(int)
    error = np.abs(np.bincount(bins, confidence - correct_mask)).sum() / len(expected_labels)
    confident_mask = confidence >= 0.6
    print_header("model", "rows", "accuracy", "mean confidence", "calibration error", "correct at p >= 0.6")
    print_row(
        model,
        len(expected_labels),
        correct_mask.mean(),
        confidence.mean(),
        error,
        f"{correct_mask[confident_mask].sum()} of {confident_mask.sum()}",
    )


def main() -> None:
    functions = [benchmark_classify, benchmark_generate, benchmark_accuracy, benchmark_mountains, benchmark_gpu]
    functions += benchmark_banking77, benchmark_server, benchmark_warm
    benchmarks = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--model", help="instead of the SmolLM2 models")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="selects the reviews")
    parser.add_argument("--data", type=Path, help="a directory with movies/reviews.csv and banking77/")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source; llama-server must be on the PATH")
    parser.add_argument("--gguf", type=Path, default=Path(tempfile.gettempdir(), "gguf"), help="keeps Q8_0 weights")
    parser.add_argument("--slots", type=int, help="of llama-server; by default, the faster of 1 and 4")
    parser.add_argument("--baseline", type=Path, help="for mountains: a checkout of another version of neurodl")
    parser.add_argument("--device", default="cuda", help="for gpu")
    parser.add_argument("--shape", choices=gpu_language.SHAPES, default="1.7B", help="for gpu")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[128, 512], help="for gpu: those of torch")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--examples", type=int, default=8, help="banking77's examples, each of a different intent")
    arguments = parser.parse_args()
    # As Ctrl-C does, SIGTERM then stops llama-server too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory), arguments)


if __name__ == "__main__":
    main()
