import math

import pytest
import torch
from torch.nn.functional import one_hot

import fw
from fw.data import Feed
from tests.plugins.music.pieces import random_tokens, tiny_xl
from tests.support.helpers import gradients

VARIANTS = [{}, {"pre_norm": True, "tied": False, "max_distance": 3, "note_status": True}]


class Recomputing:
    """The paper's equations for one row, projecting the whole detached memory at each token."""

    def __init__(self, model, keep):
        self.model, self.keep = model, keep
        self.memories, self.status = [[] for _ in model.layers], torch.zeros(88).double()

    def __call__(self, row):
        model, token = self.model, int(row.argmax())
        if 102 <= token < 278:
            self.status = self.status.clone()
            self.status[(token - 102) // 2] = token % 2 == 0
        state = row @ model.embedding.weight + (model.status(self.status) if model.status else 0)
        state = state * math.sqrt(model.width)
        for layer, memory in zip(model.layers, self.memories, strict=True):
            inputs = torch.stack([*memory[max(0, len(memory) - self.keep) :], state])
            memory.append(state.detach())
            if layer.pre_norm:
                state = state + self.attention(layer, layer.attention_norm(inputs))
                state = state + layer.feed_forward(layer.feed_forward_norm(state))
            else:
                state = layer.attention_norm(state + self.attention(layer, inputs))
                state = layer.feed_forward_norm(state + layer.feed_forward(state))
        return model.head(state)

    def attention(self, layer, inputs):
        model, heads = self.model, (layer.heads, -1)
        distances = [min(d, model.max_distance or d) for d in reversed(range(len(inputs)))]
        rates = [10000 ** (-2 * k / model.width) for k in range(model.width // 2)]
        codes = [[f(d * rate) for f in (math.sin, math.cos) for rate in rates] for d in distances]
        codes = layer.position(torch.tensor(codes, dtype=torch.float64)).unflatten(-1, heads)
        keys, values = (each.unflatten(-1, heads) for each in layer.key_value(inputs).chunk(2, -1))
        query = layer.query(inputs[-1]).view(heads)
        u, v = model.content_query[:, 0], model.position_query[:, 0]
        scores = ((query + u) * keys + (query + v) * codes).sum(-1) / math.sqrt(query.shape[-1])
        return layer.output((scores.softmax(0)[..., None] * values).sum(0).flatten())


def by_the_equations(model, tokens, keep):
    step = Recomputing(model, keep)
    return torch.stack([step(row) for row in one_hot(torch.as_tensor(tokens), 310).double()])


def example(tokens):
    return fw.Example(tokens[:1], tokens[1:])


def streams(pieces, rows, **options):
    feed = Feed(
        examples=list(map(example, pieces)),
        batch_size=rows,
        micro_batch_size=options.pop("micro", None),
    )
    return fw.build("data_scheduler", {"name": "streams", **options}, feed)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("window", [5, 200])
@torch.no_grad()
def test_whole_sequences_and_single_steps_follow_the_equations(options, window):
    model, tokens = tiny_xl(window=window, **options).eval(), random_tokens(2, 141)
    rows = [tokens[0].tolist(), tokens[1, :9].tolist()]
    expected = [by_the_equations(model, row[:-1], window - 1) for row in rows]
    torch.testing.assert_close(model(fw.Batch(list(map(example, rows)))), torch.cat(expected))

    soft = model.begin_soft(tokens[:1, :3])
    stepped = [soft(one_hot(tokens[:1, at], 310).double()) for at in range(3, 140)]
    torch.testing.assert_close(torch.cat(stepped), expected[0][3:])

    steps = model.begin([tuple(rows[0][:135]), tuple(rows[1][:2])])
    steps.advance(torch.tensor([rows[1][2], rows[0][135]]), torch.tensor([1, 0]))
    both = torch.stack([expected[1][2], expected[0][135]])
    torch.testing.assert_close(steps.logits[:, 2:], both[:, 2:])
    assert steps.logits[:, :2].isneginf().all()


@pytest.mark.parametrize("options", VARIANTS)
@torch.no_grad()
def test_each_piece_of_a_stream_is_scored_as_if_alone_whatever_its_row_held_before(options):
    model, lengths = tiny_xl(**options).eval(), [6, 17, 14, 13, 16]
    pieces = [[200 + n, *random_tokens(1, size, n)[0].tolist()] for n, size in enumerate(lengths)]
    scheduler, rows = streams(pieces, 2, length=4, memory=20), {}
    for _ in range(2 * scheduler.steps_per_epoch):
        [batch] = next(scheduler)
        logits = model(batch).split([len(each.target) for each in batch.examples])
        for each, own in zip(batch.examples, logits, strict=True):
            piece, done = rows.pop(id(each.carried.before), None) or (each.prompt[0] - 200, 0)
            expected = by_the_equations(model, pieces[piece][: done + len(own)], 99)[done:]
            torch.testing.assert_close(own, expected)
            if done + len(own) < lengths[piece]:
                rows[id(each.carried.after)] = piece, done + len(own)


def test_likelihood_gradients_do_not_depend_on_the_chunks():
    pieces, results = [random_tokens(1, size, size)[0].tolist() for size in (6, 12, 8)], []
    for micro in (None, 1, 2):
        model, scheduler = tiny_xl(), streams(pieces, 3, length=4, memory=5, micro=micro)
        for batch in [*next(scheduler), *next(scheduler)]:
            (batch.token_losses(model(batch)).mean() * batch.share).backward()
        results.append(gradients(model))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize(("prefix", "keep", "span"), [(0, 99, 5), (4, 3, 5), (2, 6, 70), (2, 0, 3)])
def test_cached_keys_and_values_give_the_gradients_of_recomputed_ones(options, prefix, keep, span):
    tokens, weights = random_tokens(2, prefix + 1), torch.randn(2, 310, dtype=torch.float64)

    def feed_back(step, detach):
        """Two spans of soft inputs, each with its own backward pass."""
        last = one_hot(tokens[:, -1], 310).double()
        for _ in range(2):
            last, loss = last.detach(), 0
            for _ in range(span):
                last = step(last).softmax(-1)
                loss = loss + (last * weights).sum()
            loss.backward()
            detach()

    cached, plain = tiny_xl(**options), tiny_xl(**options)
    steps = cached.begin_soft(tokens[:, :-1], keep)
    feed_back(steps, steps.detach)
    rows = [Recomputing(plain, keep) for _ in tokens]
    for step, row in zip(rows, one_hot(tokens[:, :-1], 310).double(), strict=True):
        for each in row:
            step(each)
    feed_back(lambda last: torch.stack([s(x) for s, x in zip(rows, last, strict=True)]), list)
    assert gradients(plain)["layers.0.key_value.weight"].abs().max() > 1e-4
    torch.testing.assert_close(gradients(cached), gradients(plain), atol=1e-10, rtol=1e-8)


def test_it_starts_near_uniform_guessing():
    model = fw.build("model", {"name": "transformer_xl", "layers": 1, "width": 20}).eval()
    batch = fw.Batch([example(random_tokens(1, 50)[0].tolist())])
    assert batch.token_losses(model(batch)).mean().item() == pytest.approx(math.log(310), abs=0.05)
