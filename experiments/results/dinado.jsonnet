local steered(name) = { name: name, args: { method: name }, tune: { rate: [3e-4, 1e-3, 3e-3, 1e-2] }, against: 'unsteered' };

{
  title: 'DiNADO',
  about: |||
    [DiNADO](dinado.md) steers flan-t5-small, through a LoRA, to use every concept of a CommonGen set (Lin et al., 2020). The published backbone is GPT-2 large.
    `prefixes` puts the label on every prefix of 48,000 plain samples, and the control `positives` learns the accepted ones among them by likelihood. `end` is the published loss, on 32,000 samples and their prompts' human sentences.
    Each takes 1,500 steps of 32. The scores are for 693 development sets, and the rates are chosen on the other 300, in runs of a quarter of the length.
    That choice is by sampled success alone, at a cost in BLEU: there, `prefixes` has a beam BLEU of 15.9 at the chosen rate, and of 17.0 at 0.001.
  |||,
  finding: |||
    `prefixes` raises sampled success by 24.4 points, but beam BLEU falls by 1.2; the published loss keeps BLEU, and adds only 6.78 points at this length.
    Plain fine-tuning on the accepted samples beats `prefixes` in every seed when sampling (58.3 against 48.2); with beams the two succeed about equally often, and `prefixes` keeps 1.1 more BLEU.
  |||,
  experiment: '../dinado/cpu.jsonnet',
  bf16: true,
  seeds: [0, 1, 2],
  scores: [
    { heading: 'Sampled success', name: 'after:sampled/success' },
    { heading: 'Beam success', name: 'after:beam/success' },
    { heading: 'Beam coverage', name: 'after:beam/coverage' },
    { heading: 'Beam BLEU', name: 'after:beam/bleu' },
    { heading: 'Loss on accepted references', name: 'after:beam/accepted_loss' },
  ],
  arms: [{ name: 'unsteered', args: { method: 'unsteered' } }] + std.map(steered, ['prefixes', 'positives', 'end']),
  tuning: { args: { split: 'val', length: 0.25 }, score: 'after:sampled/success', mode: 'max' },
  // Always predicting the acceptance rate gives the label's entropy times the mean length, which is about 8 nats.
  gates: [{ says: 'The class loss of `prefixes`', arm: 'prefixes', score: 'steer:train/class_loss', below: 7 }],
}
