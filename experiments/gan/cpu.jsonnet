// A small Transformer-XL on 144 piano performances, trained to convergence and then against a BERT.
// A second BERT only judges. docs/results.md has the scores.
// The controls: --config-args "{method: 'likelihood'}", or 'fresh_bert'. The paper's other discriminator: 'cnn'.
// 'pretrain' makes the first three stages alone, and `start` names such a run to go on from.
// 'gate' scores the starting generator, and stops before its adversarial updates would begin.
// `length` is the share of the adversarial stage to take, and split: 'val' scores the pieces for tuning.
local piano = import '../lib/piano.libsonnet';
local gan = import 'fw_gan/gan.libsonnet';
local helpers = (import 'fw/pipeline.libsonnet')('gan/cpu');

local masked_lm = { vocabulary: 310, layers: 3, width: 128, heads: 4, feed_forward: 256, positions: 64, dropout: 0, init_std: 0.04, sinusoidal_init: true };
local streams = { name: 'streams', length: 64, memory: 64 };
local falling(lr) = { optimizer: { lr: lr }, lr_scheduler: { name: 'linear', warmup_steps: 10 } };
local head_start = 250;  // the discriminator's

function(args={})
  local options = { method: 'bert', rate: 2e-5, length: 1, split: 'test', start: null } + args;
  local method = helpers.one_of('method', options.method, ['bert', 'cnn', 'fresh_bert', 'likelihood', 'pretrain', 'gate']);
  local splits = { val: piano.valid, test: piano.test };
  local pipeline = gan({
    method: if method == 'likelihood' || method == 'cnn' then method else 'bert',
    model: { name: 'transformer_xl', layers: 3, width: 128, heads: 4, feed_forward: 256, dropout: 0, window: 96, note_status: true, init_std: 0.03 },
    masked_lm: masked_lm,
    separate_judge: true,
    start: options.start,
    data: {
      train: { name: 'midi', path: piano.train, augment: true },
      val: { name: 'midi', path: piano.valid, max_length: 2048 },
      test: { name: 'midi', path: splits[helpers.one_of('split', options.split, std.objectFields(splits))] },
    },
    trainer: { batch_size: 32, report_every_n: 50, save_every_n: 250, keep_last: 1 },
    likelihood: {
      max_steps: 12000,
      data_scheduler: streams,
      optimizer: { lr: 3e-3 },
      lr_scheduler: { name: 'cosine', warmup_steps: 100, min_lr: 2e-4 },
    },
    bert: {
      max_steps: 8000,
      data_scheduler: { unit: 'span' },
      optimizer: { lr: 2e-3 },
      lr_scheduler: { warmup_steps: 100, min_lr: 2e-4 },
      eval_every_n: null,
    },
    // Without `best`, the last checkpoint is scored: likelihood would choose the one that changed least.
    adversarial: falling(2e-4) {
      max_steps: if method == 'gate' then head_start else std.ceil(2500 * options.length),
      data_scheduler: streams,
      best: null,
      model: { name: 'saved', stage: 'likelihood', [if options.start != null then 'run']: options.start },
    },
    algorithm: {
      batch_size: 64,
      sampling: { length: 64, spans: 2, memory: 64 },
      discriminator_updates: { after: null, optimizer: { lr: 3e-4 }, lr_scheduler: 'constant' },
      generator_updates: if method != 'gate' then falling(options.rate) { after: head_start },
      discriminator:
        if method == 'cnn' then { slices: 16, filters: 64 }
        else if method == 'fresh_bert' then { model: { name: 'masked_lm' } + masked_lm }
        // The published one trains only its head. So small a BERT then stays near chance.
        else { frozen_layers: [] },
    },
    evaluator: {
      data: 'test',
      length: 1024,
      samples: 128,
      other_samples: 128,
      classifier_samples: 1024,
      // A fifth of the held-out pieces is three or four, and which they are decides the accuracy.
      classifier_data: 'train',
      quarters: true,
      likelihood_samples: 8,
      batch_size: 128,
    },
  });
  local stages(ids) = [each for each in pipeline.stages if std.member(ids, each.id)];
  local after = stages(['after'])[0] { model+: { checkpoint: 'last' } };
  local cooled = after {
    id: 'cooled',
    evaluators: [each { decoder: { temperature: 0.95, top_k: 32 } } for each in super.evaluators if each.name == 'samples'],
  };
  pipeline {
    stages: stages(['likelihood', 'bert', 'judge']) + (
      if method == 'pretrain' then []
      else if method == 'gate' then stages(['before', 'adversarial'])
      else stages(['adversarial']) + [after] + helpers.when(method == 'likelihood', cooled)
    ),
  }
