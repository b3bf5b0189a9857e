local arms = import '../meta/arms.libsonnet';

arms({ task: 'cogs' }, rates=[3e-3, 6e-3, 1.2e-2], inner_rates=[0.003, 0.01, 0.03]) {
  title: 'MAML on COGS',
  about: |||
    A Transformer [parser](parsing.md) that cannot copy trains on COGS for 4,000 steps of 64 examples, at half the published width and on a sixth of the published number of examples.
    `second_order` is [MAML](meta-learning.md) with outer batches chosen by the partial-tree kernel (Conklin et al., 2021), `no_inner_step` has the same episodes at an inner rate of 0, and `supervised` has shuffled batches.
    Scores are exact match. The rates are chosen on one half of the paper's sample of the generalisation set, and the other 1,050 rows are reported.
    The other arms do not try a rate of 0.001, at which `supervised` gets 99.3 in distribution but 0.1 on that half.
  |||,
  experiment: '../meta/cpu.jsonnet',
  scores: [
    { heading: 'Generalisation', name: 'test:generalisation/exact_match' },
    { heading: 'Lexical', name: 'test:generalisation/exact_match/lexical' },
    { heading: 'Structural', name: 'test:generalisation/exact_match/structural' },
    { heading: 'In distribution', name: 'test:test/exact_match' },
  ],
  tuning: { args: { split: 'tuning' }, score: 'test:generalisation/exact_match', mode: 'max' },
  // Both are read off one of the tuning runs, which so comes first. If one fails, raise the steps in cpu.jsonnet.
  local baseline = { args: { task: 'cogs', method: 'supervised', lr: 3e-3, split: 'tuning' } },
  gates+: [
    baseline { says: 'Supervised exact match on the development set', score: 'test:test/exact_match', above: 90 },
    baseline { says: 'Supervised generalisation on the tuning half', score: 'test:generalisation/exact_match', above: 5 },
  ],
}
