// At 3e-4, the tuning run of `compositional` stops, since all its replay samples are malformed.
local adapter_rates = [1e-3, 3e-3, 8e-3];
local control(method, rates) = { name: method, args: { method: method }, tune: { rate: rates }, against: 'compositional' };

// The restaurants' samples are the first to be replayed, and Adapter+LAMOL always replays them.
// If one of these fails, double `first_epochs` in cpu.jsonnet, which all arms share.
local replay_gates(when) = [
  { says: 'The share of replay samples that are kept' + when, score: 'woz_replay:share_kept', above: 0.9 },
  { says: 'The share of those with a valid act' + when, score: 'woz_replay:share_valid/restaurant', above: 0.7 },
];

{
  title: 'Continual adapters',
  about: |||
    distilgpt2 learns RNNLG's restaurants, WOZ and RNNLG's hotels in turn, each in four passes over 1,000 examples. The method, `compositional`, makes three more to decide which modules a later task reuses.
    `adapter_lamol` shares all modules and replays, `adapter_cl` shares none, and `finetune` trains the whole network without replay. Each arm takes the best of four rates (`finetune` of five), in runs with 250 examples a task; at the lowest, 0.0003, `compositional` writes no usable replay sample, so `adapter_lamol`, whose first task is the same, does not try it.
    `real replay` is a diagnostic with one seed: the method, with real examples in place of its own samples.
    The scores are after the last task: ROUGE on test acts that the training file lacks, and joint-goal accuracy on 100 test dialogues.
    The paper trains GPT-2 on five tasks, for 12 passes over 2,500 to 6,500 examples.
  |||,
  finding: |||
    The method ends 22.7 points above fine-tuning and 5.89 above Adapter+LAMOL, with intervals that exclude 0; most of the gain is on WOZ, which it gives two modules of its own in every seed.
    It is 5.47 below AdapterCL, which has over twice the parameters: the two learn each task about equally well, but the method then forgets 8.43 points of the earlier ones, and real replay saves only a third of that (8.13 to 5.49 in its seed).
  |||,
  experiment: '../continual/cpu.jsonnet',
  bf16: true,
  seeds: [0, 1, 2],
  scores: [
    { heading: 'Mean', name: 'hotel_score:mean' },
    { heading: 'Backward transfer', name: 'hotel_score:backward_transfer' },
    { heading: 'Restaurants', name: 'hotel_score:restaurant_test/rouge' },
    { heading: 'WOZ', name: 'hotel_score:woz_test/joint_goal' },
    { heading: 'Hotels', name: 'hotel_score:hotel_test/rouge' },
    { heading: 'Modules that WOZ reuses', name: 'woz_path:reused_modules' },
    { heading: 'Modules that hotels reuse', name: 'hotel_path:reused_modules' },
    { heading: 'Adapter parameters', name: 'hotel_score:adapter_parameters' },
  ],
  arms: [
    { name: 'compositional', args: { method: 'compositional' }, tune: { rate: adapter_rates } },
    control('finetune', [3e-5, 1e-4, 3e-4, 1e-3, 3e-3]),
    control('adapter_lamol', adapter_rates),
    control('adapter_cl', [3e-4] + adapter_rates),
    // It tells bad samples from bad sharing. The rate is the one that `compositional` chose.
    { name: 'real replay', args: { method: 'compositional', replay_from: 'store', rate: 1e-3 }, seeds: [2], against: 'compositional' },
  ],
  tuning: { args: { split: 'val', examples: 250 }, score: 'hotel_score:mean', mode: 'max' },
  gates:
    [each { args: { method: 'adapter_lamol', rate: 3e-3, split: 'val', gate: true } } for each in replay_gates('')]
    + [each { arm: 'adapter_lamol' } for each in replay_gates(' at the chosen rate')],
}
