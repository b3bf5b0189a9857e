from pathlib import Path

import peft
import pytest
import safetensors.torch
import transformers

import fw
from fw.models.random_weights import require_trained
from tests.models import encoders
from tests.support.helpers import experiment, pretrained_config, train, trainer

AUTO = transformers.AutoModelForSequenceClassification
SCORING = {"id": "test", "name": "evaluate", "evaluators": ["classification"]}


def keep_weights(folder, rename):
    file = Path(folder, "model.safetensors")
    tensors = {rename(key): each for key, each in safetensors.torch.load_file(file).items()}
    tensors.pop(None, None)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "rename", [lambda key: f"_orig_mod.{key}", lambda key: None if ".1." in key else key]
)
def test_weights_that_a_checkpoint_has_lost_are_refused(family, rename):
    model = pretrained_config("base", family, config={"use_cache": False})
    keep_weights("base", rename)
    with pytest.raises(fw.UserError, match=r"lacks \d+ weights"):
        fw.build("model", model)


def test_a_layer_that_the_config_adds_must_train():
    model = pretrained_config("base", config={"n_layer": 3})
    with pytest.raises(fw.UserError, match=r"trainable: .* network.transformer.h.2.*stay frozen"):
        train(experiment(top={"model": model | {"adapter": "lora"}}))
    scoring = SCORING | {"evaluators": ["loss"]}
    with pytest.raises(fw.UserError, match="never been trained"):
        train(experiment([scoring], {"model": model}))
    run = train(experiment([trainer(max_steps=1), scoring], {"model": model}))
    assert (fw.export(run, "out") / "config.json").is_file()


def test_a_run_remembers_what_is_random_and_so_does_its_export():
    model = {"name": "masked_lm", "pretrained": encoders.pretrained()}
    stage = {"name": "adapters", "add": {"new": "lora"}}
    run = train(experiment([stage], {"model": model}))
    for source in (run.path, fw.export(run, "out")):
        with pytest.raises(fw.UserError, match=r"never been trained in network.cls.predictions"):
            require_trained(fw.load_model(source))


def test_a_new_head_is_not_scored_until_it_has_trained():
    config = encoders.experiment({"pretrained": encoders.pretrained()}, max_steps=1)
    steps = config.pop("train")
    for stages, problem in (
        ([SCORING, steps], "never been trained in network.classifier"),
        ([steps | {"trainable": ["embeddings"]}], "stay frozen"),
    ):
        with pytest.raises(fw.UserError, match=problem):
            fw.Experiment(config | {"stages": stages}).check()
    assert train(config | {"stages": [steps, SCORING]}).results["test"]["val/loss"] > 0


def test_a_missing_pooler_matters_only_if_it_is_read():
    for family, auto, name in (
        ("bert", AUTO, "classifier"),
        ("fnet", transformers.AutoModelForTokenClassification, "tagger"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(encoders.FAMILIES, "fnet", encoders.BERT)
            folder = encoders.pretrained(family, auto, name)
        keep_weights(folder, lambda key: None if "pooler" in key else key)
    assert fw.predict("tagger", ["a b"])[0]["label"]
    with pytest.raises(fw.UserError, match=r"network.bert.pooler.dense.weight"):
        fw.predict("classifier", ["a b"])


@pytest.mark.parametrize("saved", [[], ["pooler"]])
def test_a_peft_classifier_needs_its_pooler(saved):
    network = AUTO.from_pretrained(encoders.pretrained("deberta-v2"))
    settings = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, modules_to_save=saved)
    theirs = peft.get_peft_model(network, settings).eval()
    theirs.save_pretrained("adapter")
    if not saved:
        with pytest.raises(fw.UserError, match="pooler"):
            fw.predict("adapter", ["a b"])
        return
    tokens = transformers.AutoTokenizer.from_pretrained("base")("a b", return_tensors="pt")
    expected = theirs(**tokens).logits.softmax(-1).max().item()
    assert fw.predict("adapter", ["a b"])[0]["score"] == pytest.approx(expected, abs=1e-5)


def test_idle_adapters_do_not_let_the_whole_network_train_by_default():
    stages = [{"id": "add", "name": "adapters", "add": {"idle": "lora"}, "use": {}}, trainer()]
    with pytest.raises(fw.UserError, match="trainable: no adapter is in use"):
        train(experiment(stages))
