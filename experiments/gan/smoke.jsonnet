// All stages on five generated scales, with the gradient penalty. It needs no download.
// Others: --config-args "{method: 'cnn'}", "{method: 'likelihood'}", or "{loss: 'ppo-gp'}".
local gan = import 'fw_gan/gan.libsonnet';

local scales = { name: 'midi', path: 'scales' };
local streams = { name: 'streams', length: 8, memory: 12 };
local adam(lr) = { optimizer: { lr: lr }, lr_scheduler: 'constant' };
local cnn = { name: 'cnn', width: 8, slices: 2, kernels: [2, 3], filters: 4, hidden: 4 };

function(args={})
  local loss = std.get(args, 'loss', 'wgan-gp'), method = std.get(args, 'method', 'bert');
  gan({
    model: { name: 'transformer_xl', layers: 2, width: 16, heads: 2, feed_forward: 16, window: 12, note_status: true, init_std: 0.1 },
    masked_lm: { vocabulary: 310, layers: 1, width: 16, heads: 2, feed_forward: 16, positions: 16 },
    data: { train: scales, val: scales { limit: 2 }, test: scales { limit: 1 } },
    trainer: { batch_size: 3, report_every_n: 1, eval_every_n: 3 },
    likelihood: adam(0.02) { max_steps: 6, data_scheduler: streams },
    bert: adam(0.01) { max_steps: 2, data_scheduler: { unit: 'span' } },
    adversarial: adam(0.005) { max_steps: 6, data_scheduler: streams },
    algorithm: {
      loss: loss,
      sampling: { length: 8, spans: 2, prefix: 2, memory: 5, inverse_temperature: { schedule: 'exp', max: 3 } },
      discriminator_updates: adam(0.005) { after: null, every_n: 2 },
      generator_updates: adam(0.002) { after: 0, every_n: 1, weight: 1 },
      [if method == 'cnn' then 'discriminator']: cnn,
      [if std.startsWith(loss, 'ppo') then 'ppo']: { classifier: cnn { slices: 1 }, optimizer: { lr: 0.01 }, refresh_every_n: 4, group_size: 2 },
    },
    evaluator: { length: 16, samples: 2, other_samples: 2, classifier_samples: 4, block_length: 8, likelihood_samples: 1 },
  } + { [key]: args[key] for key in std.objectFields(args) if key != 'loss' })
