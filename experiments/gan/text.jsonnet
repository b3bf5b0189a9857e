// The same method on text: a small GPT-2 over bytes, on the starter's generated weather forecasts.
// It needs no download. The baseline: --config-args "{method: 'likelihood'}".
local gan = import 'fw_gan/gan.libsonnet';

local forecasts(file) = { name: 'table', path: '../../framework/fw/cli/starter/' + file, prompt: '', target: '{forecast}' };
local adam(lr) = { optimizer: { lr: lr }, lr_scheduler: 'constant' };

function(args={})
  gan({
    method: 'cnn',
    model: { name: 'causal_lm', config: { model_type: 'gpt2', n_layer: 2, n_embd: 64, n_head: 4, n_positions: 128, attn_pdrop: 0 } },
    masked_lm: null,
    data: { train: forecasts('train.csv'), val: forecasts('val.csv') },
    trainer: { batch_size: 8, report_every_n: 50, eval_every_n: 50 },
    likelihood: adam(3e-3) { max_steps: 300 },
    adversarial: adam(3e-4) { max_steps: 50 },
    algorithm: {
      discriminator: { slices: 8, filters: 32 },
      sampling: { length: 24 },
      discriminator_updates: adam(1e-3) { every_n: 1 },
      generator_updates: adam(3e-5) { after: 10, every_n: 2, weight: 1 },
    },
    evaluator: { length: 100, samples: 32, other_samples: 32 },
  } + args)
