// Adversarial fine-tuning of GPT-2 through a LoRA, on the starter's generated forecasts. At smoke size.
// For the real one: --config-args "{model: {name: 'causal_lm', pretrained: 'openai-community/gpt2', adapter: 'lora'}}".
local gan = import 'fw_gan/gan.libsonnet';

local forecasts(file, limit) = { name: 'table', path: '../../framework/fw/cli/starter/' + file, prompt: '', target: '{forecast}', limit: limit };
local adam(lr) = { optimizer: { lr: lr }, lr_scheduler: 'constant' };

function(args={})
  gan({
    method: 'cnn',
    model: { name: 'causal_lm', config: { model_type: 'gpt2', n_layer: 1, n_embd: 32, n_head: 2, n_positions: 128, initializer_range: 0.1 }, adapter: 'lora' },
    masked_lm: null,
    data: { train: forecasts('train.csv', 16), val: forecasts('val.csv', 4) },
    trainer: { batch_size: 4, report_every_n: 1, eval_every_n: 2 },
    likelihood: adam(0.01) { max_steps: 4 },
    adversarial: adam(0.003) { max_steps: 4 },
    algorithm: {
      discriminator: { width: 8, slices: 2, kernels: [2, 3], filters: 4, hidden: 4 },
      sampling: { length: 8, prefix: 2 },
      discriminator_updates: adam(0.003) { every_n: 1 },
      generator_updates: adam(0.001) { every_n: 1, weight: 1 },
    },
    evaluator: { length: 8, samples: 2, other_samples: 2 },
  } + args)
