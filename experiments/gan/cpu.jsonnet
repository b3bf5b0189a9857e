// A small Transformer-XL on 144 piano performances, at a size for a CPU.
// The other discriminator, and the baseline: --config-args "{method: 'cnn'}", or 'likelihood'.
local piano = import '../lib/piano.libsonnet';
local gan = import 'fw_gan/gan.libsonnet';

local streams = { name: 'streams', length: 64, memory: 64 };
local adam(lr) = { optimizer: { lr: lr }, lr_scheduler: 'constant' };

function(args={})
  local method = std.get(args, 'method', 'bert');
  gan({
    model: { name: 'transformer_xl', layers: 3, width: 128, heads: 4, feed_forward: 256, dropout: 0, window: 96, note_status: true, init_std: 0.03 },
    masked_lm: { vocabulary: 310, layers: 2, width: 96, heads: 4, feed_forward: 192, positions: 32, dropout: 0, init_std: 0.04, sinusoidal_init: true },
    data: {
      train: { name: 'midi', path: piano.train, augment: true },
      val: { name: 'midi', path: piano.valid },
      test: { name: 'midi', path: piano.test },
    },
    trainer: { batch_size: 32, report_every_n: 50, save_every_n: 250, keep_last: 1 },
    likelihood: {
      max_steps: 1500,
      eval_every_n: 500,
      data_scheduler: streams,
      optimizer: { lr: 3e-3 },
      lr_scheduler: { name: 'cosine', warmup_steps: 100, min_lr: 2e-4 },
    },
    bert: { max_steps: 3000, batch_size: 64, eval_every_n: null, optimizer: { lr: 2e-3 }, lr_scheduler: { warmup_steps: 50, min_lr: 1e-3 } },
    adversarial: { max_steps: 200, eval_every_n: 100, data_scheduler: streams, optimizer: { lr: 2e-4 }, lr_scheduler: { name: 'linear', warmup_steps: 10 } },
    algorithm: {
      batch_size: 16,
      sampling: { length: 64, spans: 2, memory: 64 },
      discriminator_updates: adam(if method == 'bert' then 1e-3 else 3e-4) { after: 0, every_n: 2 },
      generator_updates: adam(3e-5) { after: 40, every_n: 4 },
    } + if method == 'cnn' then { discriminator: { slices: 16, filters: 64 } } else {},
    score_last: true,
    evaluator: { samples: 32, other_samples: 32, classifier_samples: 64, block_length: 32, likelihood_samples: 18 },
  } + args)
