import itertools
import math

import pytest
import torch

import fw
from fw.core import wrap_model
from fw_dinado import success
from fw_dinado.objective import DiNADO, log_complement, sequence_losses
from fw_dinado.success import MergePiece, SoftPiece, in_pieces
from tests.support.helpers import gradients, tiny_model

A, B, END = 0, 1, 2
PREFIXES = [words for size in range(4) for words in itertools.product((A, B), repeat=size)]
SENTENCES = [(*words, END) for words in PREFIXES]
P = torch.tensor([[0.5, 0.3, 0.2] if len(u) < 3 else [0, 0, 1] for u in PREFIXES]).double()
ROWS = torch.tensor([PREFIXES.index(y[:i]) for y in SENTENCES for i in range(len(y))])
TARGETS = torch.tensor([token for y in SENTENCES for token in y])
OWNERS = torch.tensor([number for number, y in enumerate(SENTENCES) for _ in y])
LAST = torch.tensor([len(y) for y in SENTENCES]).cumsum(0) - 1
LABELS = torch.tensor([B in y for y in SENTENCES])
VARIANTS = [MergePiece, SoftPiece]


def true_success(u):
    if u[-1:] == (END,):
        return float(B in u)
    return sum(p * true_success((*u, v)) for v, p in enumerate(P[PREFIXES.index(u)].tolist()) if p)


def sentence_probabilities(table):
    return torch.zeros(15).double().index_add(0, OWNERS, table[ROWS, TARGETS].log()).exp()


def steered(direction):
    return (P.log() + direction).softmax(-1)


def toy_success(variant, direction, log_norm):
    """Through the product's own code, with tables in the place of the networks."""
    logits = P.log().clamp(min=-1e3) + direction if variant is MergePiece else direction
    pair = (lambda rows: P.log()[rows], ROWS), (lambda rows: logits[rows], ROWS)
    return in_pieces(variant, *pair, TARGETS, 3) + log_norm[ROWS, None]


def toy_losses(*arguments):
    classes, divergences = sequence_losses(toy_success(*arguments), LAST, LABELS)
    return classes, torch.zeros(15).double().index_add(0, OWNERS, divergences)


TARGET = sentence_probabilities(P) * LABELS / 0.525


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_true_success_rates_have_no_loss_and_give_the_conditional(variant):
    known = [true_success(u) for u in [(), (A,), (A, A), (A, A, A)]]
    assert known == pytest.approx([0.525, 0.45, 0.3, 0])
    rates = [
        [true_success((*u, v)) if P[n, v] else 0 for v in range(3)] for n, u in enumerate(PREFIXES)
    ]
    log_rates = torch.tensor(rates).double().log().clamp(min=-40)
    classes, consistency = toy_losses(variant, log_rates, log_rates.amax(-1))
    assert max(classes.abs().max(), consistency.abs().max()) < 1e-5
    assert steered(log_rates)[0].tolist() == pytest.approx([3 / 7, 4 / 7, 0], abs=1e-6)
    torch.testing.assert_close(
        sentence_probabilities(steered(log_rates)), TARGET, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_on_the_toy_finds_the_exact_answer(variant):
    direction = torch.zeros(15, 3, dtype=torch.float64, requires_grad=True)
    norm = torch.zeros(15, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([direction, norm], 0.1, (0.9, 0.95))

    def distance():
        return (sentence_probabilities(steered(direction.detach())) - TARGET).abs().sum() / 2

    assert distance() == pytest.approx(0.475)
    for _ in range(200):
        losses = sum(toy_losses(variant, direction, torch.nn.functional.logsigmoid(norm)))
        (losses * sentence_probabilities(P)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert distance() < 0.03
    assert sentence_probabilities(steered(direction.detach()))[LABELS].sum() > 0.99


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(3))
def test_the_best_token_has_the_norm_and_a_shift_changes_nothing(variant, seed):
    torch.manual_seed(seed)
    direction, log_norm = 3 * torch.randn(15, 3).double(), -torch.rand(15).double()
    values = toy_success(variant, direction, log_norm)
    best = torch.full([15], -math.inf).double().scatter_reduce(0, ROWS, values[:, 0], "amax")
    torch.testing.assert_close(best, log_norm)
    torch.testing.assert_close(
        toy_success(variant, direction + torch.randn(15, 1), log_norm), values
    )
    assert sequence_losses(values, LAST, LABELS)[1].min() >= -1e-9


@pytest.mark.parametrize("variant", VARIANTS)
def test_extreme_logits_keep_the_loss_and_its_gradient_finite(variant):
    torch.manual_seed(0)
    base, logits = (100.0 * torch.randn(len(ROWS), 3).sign() for _ in range(2))
    norm = (100.0 * torch.randn(len(ROWS), 1).sign()).requires_grad_()
    pair = (torch.clone, base), (torch.clone, logits.requires_grad_())
    values = in_pieces(variant, *pair, TARGETS, 3) + torch.nn.functional.logsigmoid(norm)
    loss = sum(part.sum() for part in sequence_losses(values, LAST, LABELS))
    assert all(each.isfinite().all() for each in (loss, *torch.autograd.grad(loss, [logits, norm])))


def test_the_log_complement_is_exact_at_both_ends():
    values = log_complement(torch.tensor([-1e-5, -0.5, -1.0, -40.0]))
    expected = [
        math.log(1e-5),
        math.log(1 - math.exp(-0.5)),
        math.log(1 - 1 / math.e),
        -math.exp(-40),
    ]
    assert values.tolist() == pytest.approx(expected, rel=1e-5, abs=0)


def steered_model(variant="merge", adapter=None, family="gpt2", moved=True, **more):
    base = tiny_model(family, dropout=True, **more)
    model = wrap_model(base, {"name": "dinado", "variant": variant, "adapter": adapter}).double()
    trainable = set(model.default_trainable())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trainable)
        if moved and name in trainable:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()


def labelled(model):
    examples = model.text.encode(["a =", "longer =", "b"], [" one", "", " and a third"])
    labels = [True, False, False]
    pairs = zip(examples, labels, strict=True)
    return [fw.Example(e.prompt, e.target, extra={"label": label}) for e, label in pairs]


def by_the_formulas(model, example):
    """One sequence, from full logits of plain `transformers` calls."""

    def run(language_model):
        ids = torch.tensor([example.prompt + example.target[:-1]])
        output = language_model.network(input_ids=ids, output_hidden_states=True)
        first = len(example.prompt) - 1
        return output.logits[0, first:].log_softmax(-1), output.hidden_states[-1][0, first:]

    with torch.no_grad():
        log_p, states = run(model.base)
    with model.steering() as network:
        log_q, own_states = run(network)
    d = log_q - log_p
    if model.variant == "soft":
        d, states = model.head(own_states).log_softmax(-1), own_states
    r = (d - d.amax(-1, keepdim=True)).exp() * model.norm(states).sigmoid()
    a, b = r[range(len(r)), example.target], (log_p.exp() * r).sum(-1)
    loss = -(a[-1] if example.extra["label"] else 1 - a[-1]).log()
    bernoulli = torch.distributions.Bernoulli
    return loss + 0.7 * torch.distributions.kl_divergence(bernoulli(b[1:]), bernoulli(a[:-1])).sum()


@pytest.mark.parametrize("variant", ["merge", "soft"])
@pytest.mark.parametrize(("adapter", "family"), [(None, "gpt2"), ("lora", "llama")])
@pytest.mark.parametrize("positions_a_piece", [4, 1000])
def test_loss_and_gradient_equal_the_formulas_one_sequence_at_a_time(
    variant, adapter, family, positions_a_piece, monkeypatch
):
    model = steered_model(variant, adapter, family)
    monkeypatch.setattr(success, "PIECE_ELEMENTS", positions_a_piece * model.vocabulary)
    examples = labelled(model)
    expected = sum(by_the_formulas(model, each) for each in examples) / 3
    expected.backward()
    wanted = gradients(model)
    model.zero_grad()
    loss = DiNADO(consistency_weight=0.7)(model, fw.Batch(examples))["loss"]
    loss.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), wanted, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("variant", ["merge", "soft"])
@pytest.mark.parametrize(("adapter", "family"), [(None, "gpt2"), ("lora", "gpt2"), (None, "t5")])
def test_at_the_start_q_is_p_and_every_rate_is_one_half(variant, adapter, family):
    model = steered_model(variant, adapter, family, moved=False)
    batch = fw.Batch(labelled(model))
    torch.testing.assert_close(model(batch).softmax(-1), model.base(batch).softmax(-1))
    assert model(batch, success=True).exp().flatten().tolist() == pytest.approx([0.5] * 38)
    losses = DiNADO()(model, batch)
    assert losses["class_loss"].item() == pytest.approx(math.log(2))
    assert losses["consistency_loss"].item() == pytest.approx(0, abs=1e-9)


def test_the_norm_does_not_change_q():
    model = steered_model()
    batch = fw.Batch(labelled(model))
    before = model(batch)
    model.norm[2].weight.data += 1
    assert torch.equal(model(batch), before)


def test_a_sentence_has_a_consistency_term_for_each_token_but_its_end():
    model = steered_model()
    values = model(fw.Batch(labelled(model)[:2]), success=True)
    classes, terms = sequence_losses(values, torch.tensor([4, 5]), torch.tensor([True, False]))
    assert len(classes) == 2
    assert (terms > 0).tolist() == [True, True, True, True, False, False]


@pytest.mark.parametrize("variant", ["merge", "soft"])
def test_the_logits_that_are_kept_do_not_grow_with_the_batch(variant, monkeypatch):
    model = steered_model(variant)
    monkeypatch.setattr(success, "PIECE_ELEMENTS", 8 * model.vocabulary)

    def kept(examples):
        sizes = []

        def note(tensor):
            sizes.append(tensor.numel() * (tensor.shape[-1:] == (model.vocabulary,)))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            DiNADO()(model, fw.Batch(examples))
        return sum(sizes)

    assert 0 < kept(labelled(model)) == kept(labelled(model) * 5)


@pytest.mark.parametrize(
    ("variant", "given", "reads_base"),
    [("merge", None, True), ("merge", "steering", False), ("soft", None, False)],
)
def test_the_norm_reads_the_chosen_networks_states(variant, given, reads_base):
    config = {"name": "dinado", "variant": variant, "norm_input": given}
    model, seen = wrap_model(tiny_model(), config), []
    torch.nn.init.normal_(model.copy.network.transformer.ln_f.bias)
    model.norm.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    model(batch := fw.Batch(labelled(model)), success=True)
    torch.testing.assert_close(seen, [(model.base if reads_base else model.copy).states(batch)])
    assert seen[0].requires_grad != reads_base
