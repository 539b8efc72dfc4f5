"""The detectors, `@vilt`, `@stable_diffusion`, and `@embed` on images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import neurodl
from neurodl.errors import DataError, ModelError
from neurodl.testing import FakeModel

PIXELS = np.random.default_rng(3).integers(1, 256, (40, 60, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)
BOX = '"bbox-x", "bbox-y", "bbox-w", "bbox-h"'


def run_predicate(attribute, columns, inputs=(), image=IMAGE, **options):
    """Return the output columns of a predicate for one image."""
    outputs = ", ".join(f"v{index}" for index in range(len(columns.split(",")) - len(inputs)))
    source = f"""{attribute} type look(Tensor, {columns})
        type image(Tensor)
        rel out({outputs}) = image(m) and look({", ".join(["m", *inputs, outputs])})"""
    return neurodl.compile(source, **options).run({"image": [image]})["out"]


def with_fake_answer(answer):
    return {"model": {"look": FakeModel(lambda *inputs: answer)}}


@pytest.fixture
def owl(save, small, clip_letters):
    import transformers

    config = transformers.OwlViTConfig(
        text_config={**small, "vocab_size": len(clip_letters), "max_position_embeddings": 20},
        vision_config={**small, "image_size": 32, "patch_size": 16},
        projection_dim=16,
    )
    images = transformers.OwlViTImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.OwlViTProcessor(images, clip_letters)
    model = transformers.OwlViTForObjectDetection(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return save("tiny", model, processor), processor


def test_owl_vit_agrees_with_the_library(owl):
    model, processor = owl
    output = model(**processor(text=[["cup", "hat"]], images=IMAGE, return_tensors="pt"))
    [detections] = processor.post_process_grounded_object_detection(output, 0.1, [(40, 60)])
    expected = {}
    for detection_id, index in enumerate(detections["scores"].argsort(descending=True)):
        left, top, right, bottom = detections["boxes"][index].detach().numpy().round().clip(0, [60, 40, 60, 40])
        label = ["cup", "hat"][detections["labels"][index]]
        expected[detection_id, label, left, top, right - left, bottom - top] = detections["scores"][index].item()
    attribute = f'@owl_vit(checkpoint = "tiny", output_fields = ["class", {BOX}])'
    result = run_predicate(attribute, "String, u32, String, u32, u32, u32, u32", ['" hat; cup"'])
    assert len(expected) == 4
    assert result.probabilities() == pytest.approx(expected, abs=1e-5)
    assert not len(run_predicate(attribute, "String, u32, String, u32, u32, u32, u32", ['";"']))
    with pytest.raises(ModelError, match="takes at most 20"):
        run_predicate('@owl_vit(model = "tiny")', "String, u32, String", [f'"{"x" * 30}"'])


def test_face_detection_clips_boxes_and_reports_invalid_image(owl):
    faces = run_predicate(f'@face_detection([{BOX}], model = "tiny")', "u32, u32, u32, u32, u32").probabilities()
    assert all(x + w <= 60 and y + h <= 40 and p >= 0.5 for (_, x, y, w, h), p in faces.items())
    Path("torn.jpg").write_text("not an image")
    with pytest.raises(DataError, match=r"torn\.jpg"):
        run_predicate('@face_detection([], model = "tiny")', "u32", image=Path("torn.jpg"))


DETECTIONS = [(0.2, 0, 0, 4, 4, "hat"), (0.6, 10, 20, 6, 8, "cup"), (0.05, 1, 1, 2, 2, "cup")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {(0, "cup"): 0.6, (1, "hat"): 0.2}),
        (", limit = 1", {(0, "cup"): 0.6}),
        (", limit = 0", {}),
        (", score_multiplier = 2", {(0, "cup"): 1, (1, "hat"): 0.4}),
        (", flatten_probability = true, score_threshold = 0", {(0, "cup"): 1, (1, "hat"): 1, (2, "cup"): 1}),
    ],
)
def test_detection_selection_options(options, expected):
    attribute = f'@owl_vit(object_queries = ["cup", "hat"]{options})'
    assert run_predicate(attribute, "u32, String", **with_fake_answer(DETECTIONS)).probabilities() == pytest.approx(
        expected
    )


def test_detection_is_one_event_for_any_limit_or_threshold():
    fake = FakeModel(lambda *inputs: DETECTIONS)
    source = """@owl_vit(["cup", "hat"], limit = 1) type best(Tensor, u32, String)
        @owl_vit(["cup", "hat"], score_threshold = 0.03) type any(Tensor, u32, String)
        type image(Tensor)
        rel both() = image(m) and best(m, 0, _) and any(m, 0, _)"""
    result = neurodl.compile(source, model={"best": fake, "any": fake}).run({"image": [IMAGE]})
    assert result["both"].probabilities() == {(): 0.6}


def test_fields_counts_and_crops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attribute = """@owl_vit(input_obj_count = true, expand_crop_region = 2, dump_image = true,
        output_fields = ["bbox-center-x", "bbox-center-y", "area", "cropped-image"])"""
    [(*numbers, crop)] = run_predicate(
        attribute, "String, u32, u32, u32, u32, u32, Tensor", ['"cup"', "1"], **with_fake_answer(DETECTIONS)
    )
    assert numbers == [0, 13, 24, 48]
    [saved] = Path("crops").iterdir()
    assert np.array_equal(crop, PIXELS[18:30, 8:18])
    assert np.array_equal(Image.open(saved), crop)


def test_face_is_enlarged_and_then_clipped():
    faces = run_predicate(
        f"@face_detection([{BOX}])", "u32, " * 4 + "u32", **with_fake_answer([(0.9, 1, 10, 8, 12), (0.4, 0, 0, 5, 5)])
    )
    assert faces.probabilities() == {(0, 0, 7, 11, 18): 0.9}


@pytest.fixture
def sam(save, small):
    import transformers

    config = transformers.SamConfig(
        vision_config={
            **small,
            **{"image_size": 32, "patch_size": 8, "output_channels": 16, "num_pos_feats": 8, "mlp_dim": 16},
        },
        prompt_encoder_config={"hidden_size": 16, "image_size": 32, "patch_size": 8},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2},
    )
    images = transformers.SamImageProcessor(size={"longest_edge": 32}, pad_size={"height": 32, "width": 32})
    model = transformers.SamModel(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    # So that every mask is sharp, and has a high score.
    for network in model.mask_decoder.output_hypernetworks_mlps:
        network.proj_out.weight.data *= 1000
    model.mask_decoder.iou_prediction_head.proj_out.weight.data.zero_()
    model.mask_decoder.iou_prediction_head.proj_out.bias.data.fill_(0.9)
    processor = transformers.SamProcessor(images)
    return save("tiny", model, processor), processor


def test_box_gives_the_mask_that_the_library_does(sam):
    model, processor = sam
    batch = processor(IMAGE, input_boxes=[[[5.0, 8.0, 35.0, 28.0]]], return_tensors="pt")
    output = model(**batch, multimask_output=False)
    [[[expected]]] = processor.post_process_masks(output.pred_masks, batch.original_sizes, batch.reshaped_input_sizes)
    attribute, columns = '@segment_anything(["mask", "area"], prompt_bb = true, model = "tiny")', "u32, " * 5
    result = run_predicate(attribute, f"{columns} Tensor, u32", ["5", "8", "30", "20"])
    [((detection_id, mask, area), probability)] = result.probabilities().items()
    assert (detection_id, area, probability) == (0, expected.sum(), pytest.approx(0.9))
    assert np.array_equal(mask.array[..., 0] == 255, expected)
    with pytest.raises(DataError, match="contains no pixel"):
        run_predicate(attribute, f"{columns} Tensor, u32", ["70", "8", "30", "20"])


def test_fields_of_a_segment_agree(sam):
    fields = f'[{BOX}, "area", "mask", "cropped-mask", "masked-cropped-image"]'
    attribute = f'@segment_anything({fields}, model = "tiny", points_per_side = 3'
    columns = "u32, " * 6 + "Tensor, Tensor, Tensor"
    segments = list(run_predicate(f"{attribute})", columns))
    assert segments
    for _, x, y, w, h, area, mask, cropped, masked in segments:
        mask_crop = mask.array[y : y + h, x : x + w]
        assert (mask_crop[..., 0] > 0).sum() == area == (mask.array[..., 0] > 0).sum()
        assert np.array_equal(cropped, mask_crop)
        assert np.array_equal(masked, np.where(mask_crop, PIXELS[y : y + h, x : x + w], 0))
    assert not len(run_predicate(f"{attribute}, iou_threshold = 0.95)", columns))
    assert not len(run_predicate(f"{attribute}, area_threshold = 2401)", columns))


def test_vilt_gives_the_best_answers_with_their_own_scores(save, small, letters):
    import transformers

    labels = dict(enumerate(["no", "red", "two", "yes"]))
    config = transformers.ViltConfig(
        vocab_size=len(letters), image_size=32, patch_size=16, id2label=labels, initializer_range=0.3, **small
    )
    processor = transformers.ViltProcessor(transformers.ViltImageProcessor(size={"shortest_edge": 64}), letters)
    model = save("tiny", transformers.ViltForQuestionAnswering(config), processor)
    scores = model(**processor(IMAGE, "what", return_tensors="pt")).logits[0].sigmoid().tolist()
    best = {(labels[label],): scores[label] for label in np.argsort(scores)[-2:]}
    fixed = run_predicate('@vilt(question = "what", top = 2, model = "tiny")', "String")
    assert fixed.probabilities() == pytest.approx(best, abs=1e-5)
    decided = run_predicate('@vilt(decide = true, model = "tiny")', "String, String", ['"what"'])
    assert decided.probabilities() == {max(best, key=best.get): 1}
    assert not len(run_predicate('@vilt(question = "what", score_threshold = 1, model = "tiny")', "String"))


def test_texts_and_images_share_the_space_of_clip(save, small, clip_letters):
    import transformers

    config = transformers.CLIPConfig(
        text_config={**small, "vocab_size": len(clip_letters), "eos_token_id": clip_letters.eos_token_id},
        vision_config={**small, "image_size": 32, "patch_size": 16},
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    model = save("tiny", transformers.CLIPModel(config), clip_letters, images)
    output = model(
        **clip_letters(["cup"], return_tensors="pt"),
        **images(IMAGE, size={"height": 32, "width": 32}, return_tensors="pt"),
    )
    source = """@embed(model = "tiny") type $words(String) -> Tensor
        @embed(model = "tiny") type $look(Tensor) -> Tensor
        type image(Tensor)
        rel out($words("cup"), $look(m)) = image(m)"""
    [(text_vector, image_vector)] = neurodl.compile(source).run({"image": [IMAGE]})["out"]
    assert text_vector.array == pytest.approx(output.text_embeds[0].tolist(), abs=1e-5)
    assert image_vector.array == pytest.approx(output.image_embeds[0].tolist(), abs=1e-5)


def test_image_model_embeds_by_its_first_token(save, small):
    import transformers

    images = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model = save("tiny", transformers.ViTModel(transformers.ViTConfig(image_size=32, **small)), images)
    first_state = model(**images(IMAGE, return_tensors="pt")).last_hidden_state[0, 0]
    source = '@embed(model = "tiny") type $v(Tensor) -> Tensor\ntype m(Tensor)\nrel out($v(x)) = m(x)'
    [(vector,)] = neurodl.compile(source).run({"m": [IMAGE]})["out"]
    assert vector.array == pytest.approx((first_state / first_state.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["dinov2", "convnext", "timm"])
def test_image_model_input_is_not_cropped(save, small, kind):
    import transformers

    if kind == "dinov2":
        config = transformers.Dinov2Config(image_size=28, initializer_range=0.5, **small)
        save("tiny", transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=28))
    elif kind == "convnext":
        config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1], initializer_range=0.5)
        save("tiny", transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.7))
    else:
        preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.7}
        config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=preprocessing)
    save("tiny", transformers.AutoModel.from_config(config))
    images = [Image.new("RGB", (120, 40), "white") for _ in range(3)]
    images[1].paste("red", (0, 0, 10, 40))
    images[2].paste("red", (0, 0, 120, 2))
    source = '@embed(model = "tiny") type $v(Tensor) -> Tensor  type m(Tensor)  rel out($v(x)) = m(x)'
    vectors = {tuple(vector.array.round(4)) for (vector,) in neurodl.compile(source).run({"m": images})["out"]}
    assert len(vectors) == 3


def test_stable_diffusion_is_determined_by_seed(save, small, clip_letters, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    import transformers

    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        8, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), cross_attention_dim=16, **blocks
    )
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=len(clip_letters), **small))
    components = (
        diffusers.AutoencoderKL(**blocks),
        encoder,
        clip_letters,
        unet,
        diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
    )
    save("tiny", diffusers.StableDiffusionPipeline(*components, None, None, requires_safety_checker=False))

    kernel_choices = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: kernel_choices.append(use)
    )

    def generate_image(prompt, seed):
        source = f"""@stable_diffusion(model = "tiny", steps = 2, width = 16, height = 8, seed = {seed})
            type $paint(String) -> Tensor
            rel out($paint("{prompt}"))"""
        [(image,)] = neurodl.compile(source, no_cache=True).run()["out"]
        return image

    assert generate_image("cup", 1).array.shape == (8, 16, 3)
    assert kernel_choices == [False]
    assert generate_image("cup", 1) == generate_image("cup", 1) != generate_image("cup", 2)
    with pytest.raises(ModelError, match="the prompt has 32 tokens"):
        generate_image("x" * 30, 1)
    shutil.copytree("tiny", "other")
    Path("other/text_encoder/config.json").write_text('{"attn_implementation": "absent"}')
    with pytest.raises(ModelError, match="enables remote code"):
        neurodl.compile('@stable_diffusion(model = "other") type $p(String) -> Tensor rel a($p("cup"))').run()
