"""What FSDP2 allows inside an objective, and what it sends, holds, writes and reads."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fw
from tests.support.forked_ranks import run_ranks
from tests.support.helpers import (
    ROOT,
    experiment,
    final_weights,
    model_config,
    saved_steps,
    train,
    trainer,
    write_config,
)
from tests.support.sizes import lora, save_llama, train_in_processes

pytestmark = pytest.mark.slow

PLUGIN = """
import torch
import fw
from fw.train.objectives.likelihood import Likelihood

@fw.register("objective", "test_inside")
class Inside(Likelihood):
    def __call__(self, model, batch):
        # Each rank decodes for another number of steps.
        tokens = 1 + len(batch.targets) % 5
        decoder = fw.build("decoder", {"name": "greedy", "max_new_tokens": tokens})
        with torch.no_grad():
            decoder(model, [batch.examples[0].prompt], [0])
        logits = torch.cat([model.predict(rows) for rows in model.states(batch).split(7)])
        return {"loss": batch.token_losses(logits).mean()}
"""


def test_states_predict_and_decoding_work_inside_an_objective():
    Path("inside.py").write_text(PLUGIN)
    top = {"model": model_config(dropout=False), "parallel": "fsdp"}
    settings = {"max_steps": 3, "optimizer": {"name": "sgd", "lr": 0.1}}
    config = experiment(top=top, objective="test_inside", **settings)
    train_in_processes(config, ranks=2, flags=["--plugin", "inside.py"])
    expected = final_weights(train(experiment(top=top, **settings), "plain"))
    torch.testing.assert_close(final_weights(fw.Run("runs/run")), expected, rtol=0, atol=1e-5)


def counted(config, ranks=2, status=0):
    """Each rank's counts."""
    words = ["train", "--config", write_config(config), "--logdir", "runs", "--name", "run"]
    plugin = str(ROOT / "tests" / "support" / "counting.py")
    assert run_ranks(ranks, "fw", [*words, "--plugin", plugin]) == status
    return [json.loads(Path(f"counts-{rank}.json").read_text()) for rank in range(ranks)]


def test_blocks_wait_for_no_message_and_a_rollout_gathers_them_once_if_they_fit():
    model = model_config("llama")
    model["config"] |= {"num_hidden_layers": (blocks := 3)}
    stages = [
        trainer(id=id_, model=model, max_steps=2, evaluators=[], optimizer={"lr": 0})
        | {"algorithm": {"name": "counting", "free_bytes": free}}
        for id_, free in [("roomy", 2**30), ("tight", 2**10)]
    ]
    for counts in counted(experiment(stages, {"parallel": "fsdp"})):
        assert (
            counts["roomy: gathers in blocks"] == counts["tight: gathers in blocks"] == 2 * blocks
        )
        assert not [name for name in counts if "messages in blocks" in name]
        assert counts["roomy: gathers in rollouts"] == 2 * (1 + blocks)
        assert counts["tight: gathers in rollouts"] >= 2 * (1 + 10 * blocks)


def test_ranks_that_differ_in_their_passes_with_gradients_are_refused():
    counted(experiment(top={"parallel": "fsdp"}, objective="counting_uneven"), status=2)
    assert "the same passes with gradients" in Path("runs/run/log.txt").read_text()


def values_in(files):
    """Without the random generators, of which each rank has its own."""
    tensors = [pair for file in files for pair in safetensors.torch.load_file(file).items()]
    return sum(tensor.numel() for name, tensor in tensors if "/random/" not in name)


def test_two_nodes_of_two_ranks_each_write_and_read_their_own_shards(monkeypatch):
    def config(steps):
        top = {"model": model_config("llama"), "parallel": "fsdp"}
        settings = {"optimizer": {"eps": 1e-6}, "clip_grad": 0.1, "ema_decay": 0.5}
        return experiment(top=top, max_steps=steps, evaluators=[], **settings)

    saved = train(config(2)).checkpoint()
    whole, model = values_in(saved.path.glob("*.safetensors")), saved.load_model()
    in_blocks = sum(each.numel() for block in model.blocks() for each in block.parameters())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    counts = counted(config(4), ranks=4)
    assert [each["values on meta"] for each in counts] == [in_blocks] * 4
    # Half of all that is sharded, and the whole embeddings.
    assert all(0.5 < each["values read"] / whole < 0.65 for each in counts[1:])
    folder = fw.Run("runs/run").checkpoint().path
    written = [values_in(folder.glob(f"*-rank{rank}-*")) for rank in range(4)]
    assert sum(written) == whole and max(written) < 0.35 * whole
    run, alone = train(config(6)), train(config(6), "alone")
    torch.testing.assert_close(final_weights(run), final_weights(alone), rtol=0, atol=1e-5)
    norms = [[r["train/grad_norm"] for r in each.metrics] for each in (run, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_a_full_disk_on_one_rank_stops_all_and_keeps_the_checkpoint_before(monkeypatch):
    monkeypatch.setenv("FULL_AT", "step-00000006")
    counted(experiment(top={"parallel": "fsdp"}, keep_last=1, evaluators=[]), status=1)
    run = fw.Run("runs/run")
    assert saved_steps(run) == [3] and not run.checkpoint().damage()
    assert "Earlier checkpoints are intact" in (run.path / "log.txt").read_text()


@pytest.mark.exhaustive
def test_no_rank_holds_the_whole_model_on_the_host(record_property):
    def peak(name, attempts, **size):
        parameters = save_llama(dtype=torch.float32, **size)
        stages = [{"id": "tokens", "name": "add_tokens", "tokens": ["<new>"]}]
        peaks = []
        for steps in range(1, attempts + 1):  # a second one resumes
            more = [trainer(max_steps=steps, batch_size=2)]
            config = experiment(stages + more, {"model": lora(), "parallel": "fsdp"})
            config["data"]["val"]["limit"] = 2
            peaks.append(train_in_processes(config, ranks=2, name=name)["private"])
        return 4 * parameters, max(peaks)

    _, empty = peak("tiny", 1, layers=1, width=32)
    size, full = peak("large", 2, layers=24, width=512)
    record_property("figure", (full - empty) / size)
    assert (full - empty) / size < 0.85
