"""Times `@clip` on 300 photos and 10 labels, against a batched open_clip loop that decodes in parallel.

The loop runs in float32 on a CPU, and in float16 on a GPU. The photos are seeded crops of programs/pictures, scaled to
a camera's resolution, with added noise. `--directory` selects real photos instead.

python -m benchmarks.models.clip --device cuda --random-weights --photos 4000 --batch-sizes 64 256
"""

import argparse
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import NEURODL, PYTHON, Timing, print_header, print_row, time_process
from neurodl.models import hub
from neurodl.runtime.reporting.progress import Progress

LABELS = ["cat", "dog", "fox", "lion", "rabbit", "bear", "forest", "wall", "pavement", "carpet"]
NEW_LABELS = ["eye", "nose", "ear", "paw", "tongue", "fur", "whisker", "leaf", "shadow", "collar"]
REPOSITORY = "timm/vit_base_patch32_clip_224.openai"

# The shape of that model.
CONFIG = {
    "model_cfg": {
        "embed_dim": 512,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 224, "layers": 12, "width": 768, "patch_size": 32},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12},
    },
    "preprocess_cfg": {"mean": [0.48, 0.46, 0.41], "std": [0.27, 0.26, 0.28]},
}

PROGRAM = """
@clip({labels}, prompt = "a photo of a {{{{}}}}", decide = true)
type kind(bound Tensor, String)
rel path = {{{paths}}}
rel top(p, l) = path(p) and kind($load_image(p), l)
query top
"""

BASELINE_SCRIPT = """
import json, os, sys
import open_clip, torch
from PIL import Image

job, batch_size = json.load(open(sys.argv[1])), int(sys.argv[2])
device, name = job["device"], "local-dir:" + job["model"]
dtype = torch.float32 if device == "cpu" else torch.float16
model, preprocess = open_clip.create_model_from_pretrained(name, device=device, image_resize_mode="squash")
model.to(dtype).eval()
tokens = open_clip.get_tokenizer(name)(["a photo of a " + label for label in job["labels"]])
indices = []
loader = torch.utils.data.DataLoader(
    job["paths"],
    batch_size,
    collate_fn=lambda paths: torch.stack([preprocess(Image.open(path)) for path in paths]),
    num_workers=min(os.cpu_count(), 16),
    multiprocessing_context="fork",
)
with torch.inference_mode():
    labels = model.encode_text(tokens.to(device), normalize=True)
    for pixels in loader:
        images = model.encode_image(pixels.to(device).to(dtype), normalize=True)
        indices += (images @ labels.T).argmax(1).tolist()
print(json.dumps({path: job["labels"][index] for path, index in zip(job["paths"], indices)}))
"""


def save_random_model(directory: Path) -> Path:
    import open_clip
    import safetensors.torch

    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps(CONFIG))
    safetensors.torch.save_model(open_clip.CLIP(**CONFIG["model_cfg"]), directory / "open_clip_model.safetensors")
    return directory


def generate_photos(directory: Path, count: int, width: int) -> list[Path]:
    paths = sorted((Path(__file__).parents[2] / "programs/pictures").glob("*.jpg"))
    sources, size = [Image.open(path).convert("RGB") for path in paths], (width, width * 3 // 4)
    noise = Image.fromarray(np.random.default_rng(7).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))

    def save_photo(number: int) -> Path:
        rng, source = np.random.default_rng(number), sources[number % len(sources)]
        crop_width = min(source.size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, source.width - crop_width), rng.uniform(0, source.height - crop_width * 3 / 4))
        photo = source.resize(size, Image.Resampling.BILINEAR, (left, top, left + crop_width, top + crop_width * 3 / 4))
        Image.blend(photo, noise, 0.06).save(path := directory / f"{number:03}.jpg", quality=90)
        return path

    with ThreadPoolExecutor() as executor:
        return list(executor.map(save_photo, range(count)))


def run_neurodl(directory: Path, paths: list[str], labels: list[str], *flags: str) -> Timing:
    program = directory / "photos.ndl"
    path_list = json.dumps(paths, ensure_ascii=False)[1:-1]
    program.write_text(PROGRAM.format(labels=json.dumps(labels), paths=path_list), "utf-8")
    return time_process([NEURODL, "run", program, "--format", "json", "--cache", directory / "cache", *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=300)
    parser.add_argument("--width", type=int, default=2048, help="the width of the generated photos, in pixels")
    parser.add_argument("--directory", "--folder", type=Path, help="a directory of JPEG photos to use")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64], help="those that the loop tries")
    parser.add_argument("--random-weights", action="store_true", help="download no model")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.random_weights:
            model = save_random_model(directory / "model")
        else:
            model = hub.fetch_model(REPOSITORY, Progress(quiet=False), ["open_clip_model.safetensors"])
        if arguments.directory:
            photos = sorted(arguments.directory.resolve().glob("*.[jJ][pP]*[gG]"))[: arguments.photos]
        else:
            photos = generate_photos(directory, arguments.photos, arguments.width)
        paths = list(map(str, photos))
        job = directory / "job.json"
        job.write_text(json.dumps({"model": str(model), "paths": paths, "labels": LABELS, "device": arguments.device}))
        flags = ["--device", arguments.device, *(["--model", f"kind={model}"] if arguments.random_weights else [])]
        # This run stores the converted weights, and brings the model's files into the page cache for both sides.
        run_neurodl(directory, paths[:1], ["thing"], *flags)
        loops = {size: time_process([PYTHON, "-c", BASELINE_SCRIPT, job, str(size)]) for size in arguments.batch_sizes}
        shutil.rmtree(directory / "cache")
        cold, warm, relabelled = (
            run_neurodl(directory, paths, labels, *flags) for labels in (LABELS, LABELS, NEW_LABELS)
        )

    baseline = min(loops.values())
    print_header(f"{len(paths)} photos, {len(LABELS)} labels", "seconds", "MB", "times as fast as the best loop")
    for title, timing in {
        **{f"open_clip, batches of {size}": timing for size, timing in loops.items()},
        "neurodl, empty cache": cold,
        "neurodl, new labels": relabelled,
        "neurodl, warm cache": warm,
    }.items():
        print_row(title, timing.seconds, round(timing.megabytes), baseline.seconds / timing.seconds)
    expected = json.loads(baseline.output)
    top_labels = (row["tuple"] for row in json.loads(cold.output)["top"])
    match_count = sum(expected[path] == label for path, label in top_labels)
    print(f"\nThe same top label on {match_count} of {len(paths)} photos.")


if __name__ == "__main__":
    main()
