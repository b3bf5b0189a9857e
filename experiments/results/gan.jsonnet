// What adversarial updates alone do to a generator whose likelihood training was stopped early.
// The controls are that generator as it is, the same updates against a discriminator that never
// trains, and a lower sampling temperature.
local piano = import '../lib/piano.libsonnet';
local common = import 'common.libsonnet';

local streams = { name: 'streams', length: 64, memory: 64 };
local adam(lr) = { optimizer: { name: 'adam', lr: lr }, clip_grad: 1 };
// With less momentum and a falling rate, the two players circle each other less.
local player(lr) = adam(lr) { optimizer+: { betas: [0.5, 0.99] } };
// Weight decay keeps the discriminator from growing so sure that its gradient tells nothing.
local bounded_player = player(3e-3) { optimizer+: { name: 'adamw', weight_decay: 3 } };
local shared = { batch_size: 32, data_scheduler: streams, report_every_n: 25, save_every_n: 100, keep_last: 1 };

local likelihood = shared + adam(3e-3) {
  id: 'likelihood',
  max_steps: 90,
  lr_scheduler: { name: 'cosine', warmup_steps: 20, min_lr: 2e-4 },
  evaluators: [],
};
local adversarial(rate, discriminator_updates) = shared {
  id: 'adversarial',
  max_steps: 250,
  evaluators: [{ name: 'loss', data: 'val' }],
  eval_every_n: 50,
  best: { metric: 'val/loss' },
  algorithm: {
    name: 'adversarial',
    discriminator: { name: 'cnn', slices: 4, filters: 64, kernels: [2, 3], dropout: 0 },
    loss: 'rsgan',
    // The CNN passes a gradient only to the place where a filter fires most. With many short
    // samples, that is most of their tokens.
    batch_size: 192,
    sampling: { length: 8, prefix: 3, memory: 32 },
    likelihood_updates: null,
    discriminator_updates: discriminator_updates,
    generator_updates: player(rate) { after: 10, lr_scheduler: { name: 'linear', warmup_steps: 50 } },
  },
};
local evaluate(id, model, temperature=1) = {
  id: id,
  name: 'evaluate',
  model: { name: 'saved' } + model,
  evaluators: [
    { name: 'loss', data: 'scored' },
    {
      name: 'samples',
      data: 'scored',
      judge: { name: 'saved', run: '../../runs/results/judge-model' },
      decoder: { temperature: temperature },
      length: 256,
      samples: 64,
      other_samples: 64,
      classifier_samples: 128,
      block_length: 32,
      likelihood_samples: 64,
      batch_size: 128,
    },
  ],
};
local both_checkpoints = [evaluate(each, { stage: 'adversarial', checkpoint: each }) for each in ['best', 'last']];

function(args={}) {
  model: { name: 'transformer_xl', layers: 2, width: 96, heads: 4, feed_forward: 192, dropout: 0, window: 64, note_status: true, init_std: 0.03 },
  data: {
    train: { name: 'midi', path: piano.train, augment: true },
    val: { name: 'midi', path: piano.valid, max_length: 1024 },
    scored: { name: 'midi', path: common.by_split(args, piano.valid, piano.test), max_length: 2048 },
  },
  stages: [likelihood] + common.by_method(args, 'adversarial', {
    start: [evaluate('last', { stage: 'likelihood' })],
    lower_temperature: [evaluate('last', { stage: 'likelihood' }, std.get(args, 'temperature', 0.9))],
    untrained_discriminator: [adversarial(common.rate(args, 3e-4), null)] + both_checkpoints,
    adversarial: [adversarial(common.rate(args, 1e-3), bounded_player)] + both_checkpoints,
  }),
}
