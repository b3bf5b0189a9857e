// Expands a generator and its data into Transformer-GAN's stages. docs/gan.md has the options.
local helpers = (import 'fw/pipeline.libsonnet')('gan');
local merge = helpers.merge, when = helpers.when;

local defaults = {
  method: 'bert',
  model: error "gan: give a model, such as { name: 'transformer_xl' }.",
  masked_lm: error 'gan: give masked_lm, such as { vocabulary: 310 }; or null, with the method cnn.',
  data: error 'gan: give data, with train and val.',
  trainer: {},
  likelihood: {},
  bert: {},
  adversarial: {},
  algorithm: {},
  evaluator: {},
  score_last: false,
};
local types = {
  [key]: 'object'
  for key in std.objectFields(defaults)
} + { method: 'string', score_last: 'boolean', model: 'object|string', masked_lm: 'object|null', evaluator: 'object|null' };
local decaying(lr, warmup, floor, optimizer='adam') = {
  optimizer: { name: optimizer, lr: lr },
  lr_scheduler: { name: 'inverse_sqrt', warmup_steps: warmup, min_lr: floor },
  clip_grad: 1,
};
local constant(lr) = { optimizer: { name: 'adam', lr: lr }, clip_grad: 1 };
local saved(stage, checkpoint='best') = { name: 'saved', stage: stage, checkpoint: checkpoint };
local algorithms = {
  bert: {
    discriminator: { name: 'bert', model: saved('bert', 'last') },
    loss: 'wgan-gp',
    sampling: { length: 128, spans: 2, inverse_temperature: { schedule: 'exp', max: 100 } },
    discriminator_updates: decaying(1e-5, 1000, 5e-7, 'adamw') { optimizer+: { weight_decay: 0 }, after: 100, every_n: 5 },
    generator_updates: decaying(2e-3, 1000, 1e-4) { after: 100, every_n: 5 },
  },
  cnn: {
    discriminator: { name: 'cnn' },
    loss: 'rsgan',
    sampling: { length: 64 },
    discriminator_updates: constant(1e-4) { after: 0, every_n: 50 },
    generator_updates: constant(6.25e-5) { after: 0, every_n: 10, weight: 1000 },
  },
};

function(given)
  local options = helpers.options(given, defaults, types);
  local method = helpers.one_of('method', options.method, ['bert', 'cnn', 'likelihood']);
  assert helpers.only('data set', options.data, ['train', 'val', 'test']);
  local has(key) = std.get(options.data, key) != null;
  assert has('train') && has('val') : 'gan: data needs train and val.';
  local judged = options.masked_lm != null;
  assert judged || method != 'bert' : "gan: the method bert needs a masked_lm. Without one, use method: 'cnn'.";

  local trainer(id, settings, own) = helpers.trainer([
    { id: id, name: 'trainer', max_steps: 100000, eval_every_n: 1000, save_every_n: 1000 },
    settings,
    options.trainer,
    own,
  ]);
  local best = { best: { metric: 'val/loss' } };
  local evaluate(id, stage, checkpoint='best') = {
    id: id,
    name: 'evaluate',
    model: saved(stage, checkpoint),
    evaluators:
      [{ name: 'loss', data: 'val' }]
      + when(has('test'), { name: 'loss', data: 'test' })
      + when(options.evaluator != null, merge({ name: 'samples', [if judged then 'judge']: saved('bert', 'last') }, options.evaluator)),
  };

  {
    model: options.model,
    data: options.data,
    stages:
      [trainer('likelihood', best + decaying(4e-3, 4000, 1e-4), options.likelihood)]
      + when(judged, trainer('bert', {
        model: { name: 'masked_lm' } + options.masked_lm,
        data_scheduler: { name: 'masked_blocks', length: std.get(options.masked_lm, 'positions', 512) },
        optimizer: { name: 'adamw', lr: 1e-4, weight_decay: 0 },
        lr_scheduler: { name: 'cosine', warmup_steps: 1000 },
        clip_grad: 1,
      }, options.bert))
      + [
        evaluate('before', 'likelihood'),
        // The baseline takes the same steps, with the likelihood alone.
        trainer('adversarial', best + decaying(if method == 'cnn' then 1e-3 else 2e-3, 4000, 1e-4) + {
          [if method != 'likelihood' then 'algorithm']: merge({ name: 'adversarial' } + algorithms[method], options.algorithm),
        }, options.adversarial),
      ]
      // Before the best, so that the run still ends with that model.
      + when(options.score_last, evaluate('last', 'adversarial', 'last'))
      + [evaluate('after', 'adversarial')],
  }
