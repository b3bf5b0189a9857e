"""Scoring a generator's free samples against held-out data."""

from collections.abc import Sequence

import attrs
import torch

from fw import Example, Lazy, Model, UserError, register
from fw.config import Count, DataKey
from fw.core import Context, Decoder, Tokens
from fw.evaluation import Generation, Prompt
from fw_gan.judge import Judge
from fw_gan.masked_lm import masked_lm
from fw_gan.quality import (
    MAX_TRAIN_BLOCKS,
    Classifier,
    balanced,
    classifier_accuracy,
    full_blocks,
    mean_sentence_bleu,
    require_blocks,
    spread,
)

_BLEU, _SELF_BLEU = (2, 3, 4, 5), (2, 3, 4)


@register("evaluator", "samples")
@attrs.frozen(kw_only=True)
class Samples:
    """BLEU of `samples` free samples against `data`, and self-BLEU against `other_samples` more.

    With `judge`, a trained masked_lm: how well its features tell `classifier_samples` from `data`,
    and its pseudo-log-likelihood of the first `likelihood_samples` of each.
    """

    data: DataKey = DataKey("val")
    """The key of the data set to score."""
    length: Count = 2048
    """The number of tokens in each sample."""
    samples: Count = 200
    """The number of samples whose BLEU and self-BLEU are taken."""
    other_samples: Count = 625
    """The number of further samples that are the references for self-BLEU."""
    decoder: Lazy[Decoder] = Lazy("decoder", "sample")
    """How the outputs are found."""
    batch_size: Count = 64
    """The number of sequences that are decoded together. Each beam and each sample is one."""
    judge: Lazy[Model] | None = None
    """A trained masked language model, which adds the classifier's accuracy and the
    pseudo-log-likelihood."""
    classifier_samples: Count = 256
    """The number of samples that the classifier has to tell from the data."""
    classifier_data: DataKey | None = None
    """A data set to fit the classifier on, against half of those samples. It is then scored on
    `data` and the other half. By default it is fitted on the first 80% of both, as published."""
    block_length: Count = 128
    """The number of tokens that the classifier decides on at a time."""
    quarters: bool = False
    """Whether the classifier is also scored on the samples' first and last quarters alone. It
    needs `classifier_data`."""
    likelihood_samples: Count = 200
    """The number of samples whose pseudo-log-likelihood is taken."""

    def __attrs_post_init__(self) -> None:
        if self.judge and self.block_length > self.length:
            raise UserError(f"a sample has only {self.length} tokens. Lower it.", ".block_length")
        if self.classifier_data and not self.judge:
            raise UserError("it needs a judge.", ".classifier_data")
        if self.classifier_data == self.data:
            problem = "the classifier is scored on this data set. Name another, such as 'train'."
            raise UserError(problem, ".classifier_data")
        if self.quarters and not self.classifier_data:
            raise UserError("it needs a judge, and classifier_data such as 'train'.", ".quarters")
        if self.quarters and self.block_length > self.length // 4:
            raise UserError(
                f"a quarter of a sample has only {self.length // 4} tokens. Lower it.",
                ".block_length",
            )
        for key, own in (("max_new_tokens", "length"), ("num_samples", "samples")):
            if key in self.decoder.config:
                raise UserError(f"give the evaluator's {own} instead.", f".decoder.{key}")

    @property
    def scores(self) -> list[str]:
        names = [f"bleu_{n}" for n in _BLEU] + [f"self_bleu_{n}" for n in _SELF_BLEU]
        if self.judge:
            names += [*self._parts(), "pseudo_log_likelihood", "real_pseudo_log_likelihood"]
        return [f"{self.data}/{name}" for name in names]

    def _parts(self) -> dict[str, slice]:
        """The part of each sample that the classifier is given, by the name of its score."""
        parts = {"classifier_accuracy": slice(None)}
        if self.quarters:
            size = self.length // 4
            parts["classifier_accuracy_first_quarter"] = slice(size)
            parts["classifier_accuracy_last_quarter"] = slice(self.length - size, None)
        return parts

    def dry_run(self, context: Context) -> None:
        self._generation(context, 1).dry_run()
        if self.judge:
            self._build_judge(context, self.judge)

    def __call__(self, context: Context) -> dict[str, float]:
        drawn = self._generate(context)
        real = _pieces(context.examples(self.data))
        own, others = drawn[: self.samples], drawn[self.samples :][: self.other_samples]
        values = [
            *mean_sentence_bleu(own, real, _BLEU).values(),
            *mean_sentence_bleu(own, others, _SELF_BLEU).values(),
        ]
        if self.judge:
            judge = self._build_judge(context, self.judge)
            values += self._accuracies(context, judge, real, drawn[: self.classifier_samples])
            for pieces in (drawn, real):
                first = [each[: self.length] for each in pieces[: self.likelihood_samples]]
                values.append(judge.pseudo_log_likelihood(first))
        return dict(zip(self.scores, values, strict=True))

    def _generate(self, context: Context) -> list[Tokens]:
        """As many samples as the score that needs the most."""
        count = self.samples + self.other_samples
        if self.judge:
            count = max(count, self.classifier_samples, self.likelihood_samples)
        file = context.folder / "predictions" / f"samples-{self.data}-step-{context.step:08d}.jsonl"
        outputs = self._generation(context, count).write(
            "samples", file, lambda groups: [group[0].row() for group in groups], keep_journal=True
        )
        return [group[0].tokens for group in outputs]

    def _generation(self, context: Context, count: int) -> Generation:
        start = (context.model.text.start,)
        prompts = [Prompt(context.model.text.decode(start), start, "the start")] * count
        decoder = self.decoder.replace(max_new_tokens=self.length)
        seed = context.seeds.model
        return Generation(context.model, decoder, prompts, context.runtime, seed, self.batch_size)

    def _build_judge(self, context: Context, lazy: Lazy[Model]) -> Judge:
        vocabulary = context.model.begin([(context.model.text.start,)]).logits.shape[-1]
        with torch.device("cpu"):
            model = masked_lm(lazy.build(), vocabulary, lazy.place)
        return Judge(model.to(context.runtime.device).eval(), context.runtime)

    def _accuracies(
        self, context: Context, judge: Judge, real: Sequence[Tokens], fake: Sequence[Tokens]
    ) -> list[float]:
        """One for each of `_parts`."""
        if self.classifier_data is None:
            classes = balanced(self._blocks(real), self._blocks(fake))
            return [classifier_accuracy(*map(judge.features, classes))]
        known = _pieces(spread(context.examples(self.classifier_data), MAX_TRAIN_BLOCKS))
        half = len(fake) // 2
        classes = balanced(self._blocks(known), self._blocks(fake[:half]), MAX_TRAIN_BLOCKS)
        classifier = Classifier(*map(judge.features, classes))
        held_out = spread(self._blocks(real), MAX_TRAIN_BLOCKS)
        parts = [
            spread(self._blocks([each[part] for each in fake[half:]]), MAX_TRAIN_BLOCKS)
            for part in self._parts().values()
        ]
        require_blocks(held_out, min(parts, key=len))
        real_features = judge.features(held_out)
        return [classifier.accuracy(real_features, judge.features(each)) for each in parts]

    def _blocks(self, pieces: Sequence[Tokens]) -> list[Tokens]:
        return [block for tokens in pieces for block in full_blocks(tokens, self.block_length)]


def _pieces(examples: Sequence[Example]) -> list[Tokens]:
    return [example.tokens[1:] for example in examples]
