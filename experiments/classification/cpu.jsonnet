// Intent classification on BANKING77, in full or with --config-args '{lora: true}'.
local banking = import '../lib/banking77.libsonnet';
local table = { name: 'table', prompt: '{text}', label: '{category}' };

function(args={})
  local lora = std.get(args, 'lora', false);
  {
    model: { name: 'classifier', pretrained: 'sentence-transformers/all-MiniLM-L6-v2', adapter: if lora then 'lora' },
    data: {
      train: table { path: banking.train, shuffle_seed: 0, skip: 500 },
      val: table { path: banking.train, shuffle_seed: 0, limit: 500 },
      test: table { path: banking.test },
    },
    stages: [
      {
        epochs: 3, batch_size: 32, clip_grad: 1, eval_every_n: 'epoch', save_every_n: 'epoch',
        optimizer: { lr: if lora then 5e-3 else 3e-4, weight_decay: 0 },
        lr_scheduler: { name: 'linear', warmup_steps: 50 },
      },
      { id: 'test', name: 'evaluate', evaluators: [{ name: 'classification', data: 'test' }] },
    ],
  }
