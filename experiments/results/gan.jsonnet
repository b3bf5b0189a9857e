local columns(stage) = [
  { heading: "Judge's accuracy, last quarter", name: stage + ':test/classifier_accuracy_last_quarter' },
  { heading: "Judge's accuracy, first quarter", name: stage + ':test/classifier_accuracy_first_quarter' },
  { heading: 'Self-BLEU-3', name: stage + ':test/self_bleu_3' },
];
// The likelihood's rate, as published, and a tenth of it.
local adversarial(name) = { name: name, args: { method: name }, tune: { rate: [2e-4, 2e-5] }, against: 'likelihood' };
local gate(says, score) = { says: says, score: score, args: { method: 'gate', split: 'val' } };

{
  title: 'Transformer-GAN',
  about: |||
    A Transformer-XL of three layers learns 144 piano performances from ASAP (Foscarin et al., 2020) for 12,000 steps, and each arm goes on from it for 2,500 more with the likelihood on.
    In `bert` it also plays [against a pretrained BERT](gan.md) at every fifth step, and in `fresh_bert` against one that is not pretrained. Both train their layers: with those frozen, as published, this small BERT fails the last gate.
    `likelihood` has no discriminator, and `likelihood, cooled` samples that model at a temperature of 0.95 from the top 32.
    The judge is a second BERT, which no generator meets, under a linear SVM that is fitted on the training pieces and 512 samples of 1,024 tokens. It tells blocks of 512 more from those of the test pieces, and its accuracy should fall towards 0.5 at the same test loss.
    In tuning, the judge's accuracy falls from the start's without a discriminator too: `likelihood` gets 0.584 there.
    A seed's arms share the starting generator and both BERTs. A machine that lacks those trains them again, to weights that differ if its processor does. Seed 0, the tuning and the gates have one such start; seeds 1 and 2 have another, which the hours below leave out.
  |||,
  finding: |||
    Neither discriminator makes long samples harder to tell from real music: the judge gets 0.598 with the pretrained BERT, 0.603 with the fresh one and 0.582 with none, at the same test loss, and both intervals include 0.
    The judge does see a change in sampling, since the cooled samples give it 0.806.
  |||,
  experiment: '../gan/cpu.jsonnet',
  start: { method: 'pretrain' },
  seeds: [0, 1, 2],
  scores: columns('after') + [{ heading: 'Test loss', name: 'after:test/loss' }],
  arms: [
    { name: 'likelihood', args: { method: 'likelihood' } },
    $.arms[0] { name: 'likelihood, cooled', against: 'likelihood', scores: { [each.heading]: each.name for each in columns('cooled') } },
    adversarial('bert'),
    adversarial('fresh_bert'),
  ],
  tuning: { args: { split: 'val', length: 0.4 }, score: 'after:test/classifier_accuracy_last_quarter', mode: 'min' },
  gates: [
    gate("The starting generator's validation loss, for which bigrams have 4.05,", 'before:test/loss') { below: 3.5 },
    gate("The judge's accuracy on its samples", 'before:test/classifier_accuracy') { above: 0.65, below: 0.9 },
    // One that tells nothing has a margin within about 0.02 of 0.
    gate("The discriminator's margin when the generator's updates begin", 'adversarial:train/discriminator_margin') { above: 0.05 },
  ],
}
