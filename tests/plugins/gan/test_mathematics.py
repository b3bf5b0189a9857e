import math
from collections import Counter

import numpy as np
import pytest
import sacrebleu
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import fw
from fw.core import Runtime
from fw.data import Feed
from fw_gan.judge import Judge
from fw_gan.losses import LOSSES, gradient_penalty, scores_of
from fw_gan.ppo import Ppo, Ratios
from fw_gan.quality import Classifier, balanced, classifier_accuracy, mean_sentence_bleu
from fw_gan.sampling import Crops, Sampling, gumbel_noise, straight_through
from fw_gan.temperature import InverseTemperature
from tests.plugins.music.pieces import random_tokens, tiny_xl
from tests.support.helpers import gradients, tiny_model

LN2 = math.log(2)


def sp(x):
    return math.log1p(math.exp(x))


def masked_lm(**options):
    torch.manual_seed(0)
    sizes = {"layers": 2, "width": 8, "heads": 2, "feed_forward": 8, "positions": 12, "dropout": 0}
    return fw.build("model", {"name": "masked_lm", "vocabulary": 9} | sizes | options)


@pytest.mark.parametrize(
    ("name", "at_zero", "elsewhere"),
    [
        ("standard", (2 * LN2, LN2), (sp(-0.3) + sp(-2), sp(2))),
        ("JS", (2 * LN2, -LN2), (sp(-0.3) + sp(-2), -sp(-2))),
        ("KL", (2 * LN2, 0), (sp(-0.3) + sp(-2), 2)),
        ("hinge", (2, 0), (0.7, 2)),
        ("tv", (0, 0), (math.tanh(-2) - math.tanh(0.3), math.tanh(2))),
        ("wgan", (0, 0), (-2.3, 2)),
        ("rsgan", (LN2, LN2), (sp(-2.3), sp(2.3))),
        ("ppo", (0, 0), (-2.3, 2)),
    ],
)
def test_losses_at_known_scores(name, at_zero, elsewhere):
    for scores, expected in [((0.0, 0.0), at_zero), ((0.3, -2.0), elsewhere)]:
        real, fake = (torch.full((3, 2), each) for each in scores)
        losses = [loss(real, fake).mean().item() for loss in LOSSES[name]]
        assert losses == pytest.approx(expected, abs=1e-6)


def test_ppo_weighs_fakes_by_their_softmax_without_its_gradient():
    fake = torch.tensor([[0.0], [math.log(3)]], requires_grad=True)
    LOSSES["ppo"].discriminator(torch.zeros(2, 1), fake).mean().backward()
    assert fake.grad.flatten().tolist() == pytest.approx([0.25, 0.75])


def test_the_ppo_ratio_is_one_on_a_refresh_and_clipped_above():
    ratios, rows = Ratios(Ppo(refresh_every_n=4), 1, 2, Runtime()), range(2)
    first, later = torch.tensor([0.5, -1.0]), torch.tensor([1.5, -2.0])
    for step, logits, expected in [
        (1, first, [1, 1]),
        (2, later, [1 / math.e, 1.4]),
        (4, later, [1, 1]),
    ]:
        ratios.begin(step)
        assert ratios.clipped(logits, 0, rows).tolist() == pytest.approx(expected)
        ratios.finish()


def test_the_penalty_of_a_linear_discriminator():
    class Linear:
        weight = torch.randn(4, 3)

        def embed(self, one_hots):
            return one_hots

        def score(self, embedded):
            return (embedded * self.weight).sum((1, 2))[:, None]

    penalty = gradient_penalty(Linear(), torch.rand(5, 4, 3), torch.rand(5, 4, 3), torch.rand(5))
    torch.testing.assert_close(penalty, (Linear.weight.norm() - 1) ** 2)


@pytest.mark.parametrize("name", ["cnn", "bert"])
def test_the_penalty_has_the_gradient_of_finite_differences(name):
    if name == "cnn":
        network = fw.build("discriminator", {"name": "cnn", "slices": 2, "filters": 3}, 9)
    else:
        from fw_gan.discriminators import Bert

        network = Bert(9, masked_lm())
    network = network.double().eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    inputs = [torch.rand(size, dtype=torch.float64) for size in [(2, 6, 9), (2, 6, 9), 2]]
    gradient_penalty(network, *inputs).backward()
    moves = {p: torch.randn_like(p) for p in network.parameters() if p.grad is not None}

    def after(step):
        with torch.no_grad():
            for parameter, move in moves.items():
                parameter += step * move
        return gradient_penalty(network, *inputs).item()

    expected = (after(1e-7) - after(-2e-7)) / 2e-7
    assert sum((p.grad * move).sum() for p, move in moves.items()) == pytest.approx(expected, 1e-4)


def test_the_cnn_scores_each_slice_by_the_same_filters():
    config = {"name": "cnn", "width": 4, "slices": 2, "kernels": [2, 3], "filters": 3}
    cnn, rows = fw.build("discriminator", config, 9).eval(), torch.rand(2, 6, 9) * 20
    for number, part in enumerate(cnn.projection(rows).chunk(2, -1)):
        z = torch.cat([each(part.mT).relu().amax(-1) for each in cnn.convolutions], 1)
        t = cnn.highway(z)
        expected = cnn.output(t.sigmoid() * t.relu() + (1 - t.sigmoid()) * z)[:, 0]
        torch.testing.assert_close(scores_of(cnn, rows)[:, number], expected)


@pytest.mark.parametrize("beta", [0.1, 1, 100])
def test_draws_are_one_hot_follow_the_softmax_and_have_the_soft_gradient(beta):
    logits, weights = torch.tensor([1.0, 0.0, -1.0], requires_grad=True), torch.randn(20000, 3)
    noise = gumbel_noise([7], (20000, 3), logits.detach())[0]
    draws = straight_through(logits, noise, beta)
    assert set(draws.flatten().tolist()) == {0, 1}
    torch.testing.assert_close(draws.mean(0), logits.softmax(0), atol=0.01, rtol=0)
    soft = (beta * (logits + noise)).softmax(-1)
    ours, expected = (torch.autograd.grad((each * weights).sum(), logits) for each in (draws, soft))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("make", [tiny_xl, tiny_model, lambda: tiny_model("llama")])
def test_fakes_begin_with_the_real_prefix_and_go_on_by_the_models_own_logits(make):
    model, crops = make().eval(), random_tokens(2, 8)
    sampling = Sampling(length=8, prefix=3, spans=2)
    spans = []
    for span in sampling(model, crops.tolist(), [5, 6], 1.0, Runtime(), differentiable=True):
        span.fake[..., 100].sum().backward()
        spans.append(span)
    real, fake = (torch.cat(each, 1).argmax(-1) for each in list(zip(*spans, strict=True))[1:])
    assert torch.equal(real, crops) and torch.equal(fake[:, :3], crops[:, :3])
    logits = model(fw.Batch([fw.Example(row[:3], row[3:]) for row in fake.tolist()]))
    seeds = [[fw.core.derive_seed(seed, number) for seed in (5, 6)] for number in (0, 1)]
    noise = [
        gumbel_noise(own, (n, logits.shape[1]), logits)
        for own, n in zip(seeds, (1, 4), strict=True)
    ]
    assert torch.equal(
        (logits + torch.cat(noise, 1).flatten(0, 1)).argmax(-1), fake[:, 3:].flatten()
    )


def test_truncating_leaves_only_the_last_steps_gradient():
    def gradient(truncate):
        model, sampling = tiny_xl(), Sampling(length=4, prefix=1, truncate_backprop=truncate)
        [span] = sampling(model, [[100] * 4], [0], 1.0, Runtime(), differentiable=True)
        span.fake[0, -1, 7].backward()
        return span.fake.detach(), gradients(model)

    (fake, through_time), (_, truncated), model = gradient(False), gradient(True), tiny_xl()
    logits = model.begin_soft(fake[:, :2].argmax(-1))(fake[:, 2])
    noise = gumbel_noise([fw.core.derive_seed(0, 0)], (3, 310), fake)[:, -1]
    (logits + noise).softmax(-1)[0, 7].backward()
    torch.testing.assert_close(truncated, gradients(model))
    assert not through_time["head.bias"].allclose(truncated["head.bias"])


def test_crops_visit_every_piece_and_place_that_is_long_enough():
    examples = [
        fw.Example([10 * n], range(10 * n + 1, 10 * n + size)) for n, size in enumerate([5, 3, 4])
    ]
    assert {Crops(examples, 4).draw(seed)[0] for seed in range(60)} == {0, 1, 20}
    with pytest.raises(fw.UserError, match="longest example has 5 tokens"):
        Crops(examples, 6)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("lin", [1, 3, 9]),
        ("quad", [1, 1.5, 9]),
        ("sqrt", [1, 5, 9]),
        ("log", [1, 1 + 8 * math.log(2, 5), 9]),
        ("exp", [1, 9**0.2, 9**0.8]),
        ("sigmoid", [1 + 8 / (1 + math.exp(x)) for x in (10, 6, -6)]),
    ],
)
def test_inverse_temperatures(schedule, expected):
    beta = InverseTemperature(schedule=schedule, max=9)
    assert [beta.at(step, 5) for step in (0, 1, 4)] == pytest.approx(expected)


def test_bleu_is_sacrebleus():
    random = np.random.default_rng(0)
    samples, references = (
        [random.integers(5, size=size).tolist() for size in sizes]
        for sizes in ([9, 14, 30], [12, 25])
    )
    words = [[" ".join(map(str, each)) for each in own] for own in (samples, references)]
    for order, score in mean_sentence_bleu(samples, references, [2, 5]).items():
        bleu = sacrebleu.BLEU(tokenize="none", smooth_method="floor", max_ngram_order=order)
        assert score == pytest.approx(
            np.mean([bleu.corpus_score([s], [[r] for r in words[1]]).score for s in words[0]])
        )


def test_the_classifier_is_at_chance_for_one_distribution_and_its_classes_are_equal():
    real, fake = np.random.default_rng(0).normal(size=(2, 1000, 3))
    assert classifier_accuracy(real, fake) == pytest.approx(0.5, abs=0.07)
    assert classifier_accuracy(real, fake + np.array([2, 0, 0])) == pytest.approx(0.841, abs=0.05)
    many, few = balanced(range(4000), range(1000))
    assert few == list(range(1000)) and many == sorted(set(many))
    # Of samples with four blocks each, it takes blocks from every place.
    assert np.bincount(np.array(many) % 4) == pytest.approx([250] * 4, abs=40)


def test_the_classifier_decides_as_libsvm_does():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(6, 6))
    real, fake = (random.normal(mean, size=(600, 6)) @ mixing for mean in (0, 0.5))
    exact = make_pipeline(StandardScaler(), SVC(C=1, kernel="linear"))
    exact.fit(np.concatenate([real[:300], fake[:300]]), np.repeat([1, 0], 300))
    both = np.concatenate([real[300:], fake[300:]])
    said_real = exact.predict(both) == 1
    assert Classifier(real[:300], fake[:300]).accuracy(both[said_real], both[~said_real]) > 0.98


@torch.no_grad()
def test_the_judge_reads_a_long_block_in_windows():
    model, blocks = masked_lm().eval(), torch.randint(9, (3, 29))
    logits = torch.cat([model.network(input_ids=each).logits for each in blocks.split(12, 1)], 1)
    found = Judge(model, Runtime()).features(blocks.tolist())
    np.testing.assert_allclose(found, logits.amax(1), atol=1e-6)


@torch.no_grad()
def test_masking_in_turn_and_padding_agree_with_plain_bert():
    model, block = masked_lm().eval(), [3, 1, 4, 1, 5]
    rows = torch.tensor(block).repeat(5, 1).fill_diagonal_(9)
    expected = model.network(input_ids=rows).logits.diagonal().T
    torch.testing.assert_close(model.masked_in_turn(fw.Batch([]), block, 5), expected)
    examples = [fw.Example([1], [2] * size) for size in (4, 11)]
    feed = Feed(examples=examples, batch_size=2, model=model)
    [batch] = next(fw.build("data_scheduler", {"name": "masked_blocks", "length": 12}, feed))
    alone = torch.cat([model(fw.Batch([each])) for each in batch.examples])
    torch.testing.assert_close(model(batch), alone)


@pytest.mark.parametrize(("unit", "adjacent"), [("token", (0.1, 0.2)), ("span", (0.65, 0.85))])
def test_masking_takes_15_percent_and_masks_80_percent_of_those(unit, adjacent):
    model, fates, pairs = masked_lm(vocabulary=1000), Counter(), 0
    feed = Feed(examples=[fw.Example([0], [0] * 199)] * 200, batch_size=200, model=model)
    [batch] = next(fw.build("data_scheduler", {"name": "masked_blocks", "unit": unit}, feed))
    for each in batch.examples:
        tokens, chosen = each.prompt, each.positions
        assert len(chosen) == 30 and {at for at, token in enumerate(tokens) if token} <= {*chosen}
        fates.update({1000: "mask", 0: "kept"}.get(tokens[at], "random") for at in chosen)
        pairs += sum(at + 1 in chosen for at in chosen)
    shares = {fate: count / 6000 for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "random": 0.1, "kept": 0.1}, abs=0.03)
    assert adjacent[0] < pairs / 6000 < adjacent[1]
