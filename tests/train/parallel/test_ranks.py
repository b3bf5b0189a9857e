import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fw
from fw.core import Runtime
from fw.core.runtime.ranks import Ranks
from fw.data import Feed
from tests.support import toys  # noqa: F401
from tests.support.forked_ranks import run_ranks
from tests.support.helpers import (
    FW,
    ROOT,
    TOYS,
    assert_same_run,
    experiment,
    final_weights,
    load_plain,
    model_config,
    train,
    trainer,
    untimed,
    write_config,
)
from tests.support.matrix import exhaustive

slow = pytest.mark.slow
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def words_for(config, name):
    file = write_config(config, f"{name}.jsonnet")
    return ["train", "--config", file, "--logdir", "runs", "--plugin", TOYS]


def on_ranks(count, config, name="ranks"):
    assert run_ranks(count, "fw", words_for(config, name)) == 0
    return fw.Run(f"runs/{name}")


def launched(count, config, name="ranks", status=0):
    """Through `--nproc`, which is slower, for what the launcher shows and returns."""
    command = [*FW, *words_for(config, name), "--nproc", str(count)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == status, process.stderr
    return fw.Run(f"runs/{name}") if status == 0 else process.stderr


def uneven(family="gpt2", **top):
    """22 rows in batches of 7 end with a batch of one; 7 are scored. One adapter is idle."""
    generation = {
        "name": "generation",
        "metrics": ["token_f1"],
        "decoder": {"max_new_tokens": 4},
        "batch_size": 2,
    }
    common = {
        "batch_size": 7,
        "micro_batch_size": 3,
        "clip_grad": 1,
        "evaluators": [{"name": "loss", "batch_size": 2}, generation],
        # With a smaller eps, Adam turns rounding noise in a zero gradient into whole steps.
        "optimizer": {"eps": 1e-6, "weight_decay": 0.1},
        "eval_at_start": True,
    }
    own_optimizer = {"match": ["adapters.used"], "optimizer": {"name": "sgd", "momentum": 0.5}}
    stages = [
        {
            "id": "grow",
            "name": "adapters",
            "add": {"used": "lora", "idle": "houlsby"},
            "use": "used",
        },
        trainer(id="all", trainable=["*"], ema_decay=0.5, param_groups=[own_optimizer], **common),
        {
            "id": "samples",
            "name": "generate",
            "data": "val",
            "batch_size": 2,
            "decoder": {"name": "sample", "max_new_tokens": 4},
        },
        trainer(id="lora", data="samples", max_steps=3, activation_checkpointing=True, **common),
    ]
    return experiment(stages, top={"model": model_config(family, dropout=False), **top})


def assert_close_run(run, expected):
    torch.testing.assert_close(final_weights(run), final_weights(expected), rtol=0, atol=1e-5)
    for stage, results in expected.results.items():
        scores = {key: value for key, value in results.items() if "perplexity" not in key}
        assert {key: run.results[stage][key] for key in scores} == pytest.approx(scores, abs=1e-5)
    for ours, theirs in zip(untimed(run), untimed(expected), strict=True):
        assert ours.pop("stage") == theirs.pop("stage")
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("count", "size", "micro"), [(1, 3, None), (7, 3, 2), (8, 2, 3), (5, 4, 1)]
)
def test_ranks_share_a_batch_exactly_and_take_as_many_passes(count, size, micro):
    examples = [fw.Example([row], [0] * (1 + row % 3)) for row in range(count)]
    splits = [
        Feed(
            examples=(),
            batch_size=count,
            micro_batch_size=micro,
            runtime=Runtime(ranks=Ranks(rank, size)),
        ).split(examples)
        for rank in range(size)
    ]
    counted = [batch for split in splits for batch in split if batch.share]
    assert len({len(split) for split in splits}) == 1
    assert sorted(e.prompt[0] for batch in counted for e in batch.examples) == list(range(count))
    assert sum(batch.share for batch in counted) == pytest.approx(size)


@slow
@pytest.mark.parametrize(
    ("count", "parallel", "family"),
    [
        (2, "ddp", "gpt2"),
        exhaustive(3, "ddp", "gpt2"),
        exhaustive(2, "fsdp", "gpt2"),
        (3, "fsdp", "llama"),
        (2, "fsdp", "t5"),
    ],
)
def test_ranks_agree_with_one_process(count, parallel, family):
    run, one = on_ranks(count, uneven(family, parallel=parallel)), train(uneven(family))
    assert_close_run(run, one)
    outputs = "stages/samples/outputs.jsonl"
    assert (run.path / outputs).read_text() == (one.path / outputs).read_text()
    before, after = final_weights(run, stage="grow"), final_weights(run)
    assert all(torch.equal(after[name], before[name]) for name in after if ".idle." in name)
    assert (run.path / "log.txt").read_text().count("all: finished") == 1


@slow
def test_thousands_of_gathers_do_not_corrupt_a_ranks_memory():
    assert run_ranks(2, "tests.support.gathering", []) == 0


@slow
def test_updaters_reduce_for_an_algorithm_without_an_engine_and_all_skip_together():
    config = uneven()
    config["stages"][1]["algorithm"] = {"name": "toy_by_hand", "fault": "nan", "at": [2]}
    run = launched(3, config)
    assert_close_run(run, train(config))
    assert sum(record.get("train/skipped", 0) for record in run.metrics) == 1


def signalled(config, step):
    return config | {"loggers": [{"name": "toy_signal", "step": step}]}


@slow
@pytest.mark.parametrize("parallel", [exhaustive("ddp"), "fsdp"])
def test_two_ranks_resume_to_the_bit_after_one_is_signalled(parallel):
    config = experiment(top={"parallel": parallel, "precision": "fp16"}, save_every_n=None)
    assert "Traceback" not in launched(2, signalled(config, 2), status=143)
    assert fw.Run("runs/ranks").checkpoint().step == 2
    assert_same_run(on_ranks(2, config), on_ranks(2, config, "unbroken"))


@slow
def test_optimizers_are_sharded_saved_and_resumed_on_another_number_of_ranks():
    optimizers = [{"name": "adamw", "eps": 1e-6}, {"name": "sgd", "momentum": 0.9}, "lamb"]
    top = {"model": model_config("llama", dropout=False), "parallel": "fsdp"}

    def config(done, steps):
        stages = [
            trainer(id=f"s{n}", optimizer=each, max_steps=4) for n, each in enumerate(optimizers)
        ]
        return experiment([*stages[:done], stages[done] | {"max_steps": steps}], top=top)

    on_ranks(2, config(0, 2))
    train(config(1, 2), "ranks")  # one process takes up the first stage, and begins the second
    on_ranks(2, config(2, 2))
    run = train(config(2, 4), "ranks")
    torch.testing.assert_close(
        final_weights(run), final_weights(train(config(2, 4))), rtol=0, atol=1e-5
    )
    assert load_plain(fw.export(run, "out")).config.model_type == "llama"


@slow
def test_when_one_rank_fails_all_end_and_its_error_is_shown():
    shown = launched(
        2, experiment(algorithm={"name": "toy_by_hand", "fault": "raise", "at": [4]}), status=1
    )
    assert "rank 1: failed: Crash: the real cause" in shown and shown.count("Traceback") == 1
    assert "the real cause" in Path("runs/ranks/log.txt").read_text()


@slow
def test_a_failed_evaluation_on_several_ranks_keeps_the_save_that_was_due():
    Path("fail-at-4").touch()
    launched(
        2,
        experiment(evaluators=[{"name": "toy_scripted", "values": [1]}], save_every_n=4),
        status=1,
    )
    assert fw.Run("runs/ranks").checkpoint().step == 4


@slow
def test_a_mistake_exits_2_and_is_told_once():
    shown = launched(2, experiment(trainable=["nope"]), status=2)
    assert shown.count('the pattern "nope"') == 1 and "Traceback" not in shown


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_records(name):
    file = Path(f"runs/{name}/metrics.jsonl")
    return lambda: file.exists() and file.stat().st_size


@slow
@pytest.mark.parametrize("number", [exhaustive(signal.SIGINT), signal.SIGKILL])
def test_ranks_end_with_their_launcher(number):
    import filelock

    config = experiment(max_steps=5000, save_every_n=None)
    with subprocess.Popen([*FW, *words_for(config, "long"), "--nproc", "2"]) as process:
        wait_for(has_records("long"))
        process.send_signal(number)
    with filelock.FileLock("runs/long/.lock", timeout=10):
        status = fw.Run("runs/long").info["status"]
    assert (process.returncode, status) == (
        (130, "interrupted") if number == signal.SIGINT else (-9, "running")
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@slow
def test_two_torchrun_agents_act_as_two_nodes():
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "fw"]
    words = words_for(uneven(), "nodes")
    agents = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                f"--node-rank={node}",
                *options,
                *words,
            ],
            env=os.environ | LOOPBACK,
        )
        for node in range(2)
    ]
    assert [agent.wait(240) for agent in agents] == [0, 0]
    assert_close_run(fw.Run("runs/nodes"), train(uneven()))


@slow
def test_the_slurm_script_saves_and_requeues():
    """Shell stand-ins take the place of Slurm's commands; torchrun and fw are real."""
    placeholders = {
        "srun": 'echo $$ > step.pid; shift 2; exec torchrun --local-addr=127.0.0.1 "$@"',
        "scancel": 'kill -TERM "$(cat step.pid)"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    Path("bin").mkdir()
    for name, body in placeholders.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = os.pathsep.join(
        [str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    slurm = {"SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    environment = os.environ | LOOPBACK | slurm | {"PATH": path, "FW_PORT": str(free_port())}
    words = words_for(experiment(max_steps=5000, save_every_n=None), "job")[1:]
    with subprocess.Popen(
        ["bash", ROOT / "tools/slurm/train.sbatch", *words], env=environment
    ) as job:
        wait_for(has_records("job"))
        job.send_signal(signal.SIGUSR1)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert fw.Run("runs/job").checkpoint().resumable
