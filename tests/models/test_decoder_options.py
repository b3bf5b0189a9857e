import pytest
import torch

import fw
from fw.models import StreamingDecoder
from tests.support.helpers import load_plain, pretrained_config, tiny_model

PROMPTS = ["a cat =", "one more prompt"]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_repetition_penalty_is_that_of_transformers(family, beams):
    model = fw.build("model", pretrained_config("base", family))
    plain, prompts = load_plain("base"), model.text.encode_prompts(PROMPTS)
    name = {"name": "beam", "num_beams": beams} if beams > 1 else {"name": "greedy"}
    options = {"max_new_tokens": 8, "repetition_penalty": 3.0}
    with torch.no_grad():
        outputs = fw.build("decoder", name | options)(model, prompts, [0, 1])
        assert outputs != fw.build("decoder", name | {"max_new_tokens": 8})(model, prompts, [0, 1])
    for prompt, [ours] in zip(prompts, outputs, strict=True):
        theirs = plain.generate(torch.tensor([prompt]), num_beams=beams, do_sample=False, **options)
        assert list(ours) == theirs[0, 1 if family == "t5" else len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["greedy", "sample", "beam"])
def test_a_stop_string_ends_an_output_and_is_no_part_of_it(name):
    pretrained_config("base")
    letters = set(tiny_model().text.tokenize(["ab"])[0])
    decoder = {
        "name": name,
        "max_new_tokens": 30,
        "banned_tokens": [t for t in range(257) if t not in letters],
    }
    stops = ["aab", "bba", "aaaa", "bbbb", "abab"]
    [row] = fw.generate("base", PROMPTS[:1], decoder | {"stop": stops})
    assert row["finished"] and len(row["output"]) < 4
    if name != "beam":
        [whole] = fw.generate("base", PROMPTS[:1], decoder)
        assert whole["output"].removeprefix(row["output"]).startswith(tuple(stops))
        model, pieces = fw.load_model("base"), []
        streaming = StreamingDecoder(model, fw.build("decoder", decoder | {"stop": stops}))
        text = streaming(model.text.encode_prompts(PROMPTS)[0], 0, pieces.append)
        assert "".join(pieces) == text and streaming.finished


def test_log_probabilities_are_those_of_transformers():
    pretrained_config("base")
    [row] = fw.generate(
        "base", PROMPTS[:1], {"name": "greedy", "max_new_tokens": 5, "log_probs": True}
    )
    plain, ids = load_plain("base"), torch.tensor(tiny_model().text.encode_prompts(PROMPTS[:1]))
    made = plain.generate(
        ids, max_new_tokens=5, do_sample=False, output_scores=True, return_dict_in_generate=True
    )
    expected = plain.compute_transition_scores(made.sequences, made.scores, normalize_logits=True)
    assert row["log_probs"] == pytest.approx(expected[0].tolist(), abs=1e-5)
