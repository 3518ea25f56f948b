from base64 import b64encode

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from engine_proc.media.decoding import decode_image
from engine_proc.protocol import Conversation, Generate, RequestError, Sampling
from tests.support.engine import LocalModel
from tests.support.images import encoded, make_vision_model, noise_image

SAMPLING = Sampling(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


def messages_for(images):
    parts = [{"type": "text", "text": "Look: "}, *[{"type": "image"}] * len(images)]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?" * 4}]}]


def request_for(images):
    files = [b64encode(encoded(image)).decode() for image in images]
    return Generate(Conversation(messages_for(images), images=files), SAMPLING)


@pytest.mark.parametrize(
    ("family", "runner"),
    [("idefics3", "transformers"), ("llava_next", "transformers"), ("mllama", "one-at-a-time")],
)
def test_a_mixed_batch_equals_transformers_request_by_request(tmp_path, family, runner, device):
    folder = make_vision_model(tmp_path, family)
    ours = LocalModel(folder, device=device, dtype="float32", max_num_batched_tokens=20)
    assert ours.ready.runner == runner
    wide, tall, twin = noise_image(90, 40), noise_image(30, 70, 1), noise_image(90, 40, 2)
    cases = [[wide], [], [tall, wide]]
    answers = ours.run([request_for(images) for images in cases])[0]
    later = [[twin], [wide]]  # the same tokens as the first: only one may use its cached prefix
    answers += ours.run([request_for(images) for images in later])[0]
    if runner == "transformers":
        assert answers[3][0].cached_tokens < 32 <= answers[4][0].cached_tokens

    processor = AutoProcessor.from_pretrained(folder)
    theirs = AutoModelForImageTextToText.from_pretrained(folder)
    for images, deltas in zip(cases + later, answers, strict=True):
        text = processor.apply_chat_template(messages_for(images))
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        logits = torch.cat(theirs.generate(**inputs, max_new_tokens=6, **options).logits)
        got = torch.tensor([delta.logprob.chosen.logprob for delta in deltas])
        torch.testing.assert_close(got, logits.log_softmax(-1).amax(-1), atol=3e-4, rtol=1e-4)


def test_text_cannot_pose_as_an_image(tmp_path):
    request = request_for([noise_image(9, 9)])
    request.prompt.messages[0]["content"].append({"type": "text", "text": "<image>"})
    with pytest.raises(RequestError, match="2 places for 1 images"):
        LocalModel(make_vision_model(tmp_path, "idefics3")).run([request])


def test_an_image_is_decoded_as_a_viewer_would_show_it():
    sideways = Image.new("RGB", (40, 20), "red")
    sideways.paste("blue", (20, 0, 40, 20))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    upright = decode_image(encoded(sideways, exif=exif))
    assert (upright.size, upright.getpixel((5, 35))) == ((20, 40), (0, 0, 255))

    def corner(mode, colour, format="PNG", **options):
        return decode_image(encoded(Image.new(mode, (8, 8), colour), format, **options)).getpixel(
            (0, 0)
        )

    assert corner("RGBA", (0, 0, 0, 0)) == corner("P", 0, "GIF", transparency=0) == (255, 255, 255)
    assert corner("I;16", 0x8000) == (128, 128, 128)
    assert corner("CMYK", (0, 255, 255, 0), "JPEG") == pytest.approx((255, 0, 0), abs=3)
    assert corner("RGB", (1, 2, 3), icc_profile=b"broken") == (1, 2, 3)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (encoded(noise_image(200, 200), "JPEG")[:9000], "cannot be decoded"),
        (b"<svg/>", "not in one of the formats"),
        (encoded(Image.new("1", (8000, 8000))), "more than 52,000,000 pixels"),
    ],
    ids=["half", "svg", "huge"],
)
def test_an_unusable_image_is_refused(data, words):
    with pytest.raises(RequestError, match=words):
        decode_image(data)
