// distilgpt2 on the E2E restaurant descriptions, at a size for a CPU, then BLEU on the test set.
// With an adapter: --config-args "{method: 'lora'}", or 'houlsby'.
local e2e = import '../lib/e2e.libsonnet';

local methods = {
  full: { lr: 3e-4, adapter: null },
  lora: { lr: 3e-3, adapter: { name: 'lora', rank: 8 } },
  houlsby: { lr: 3e-3, adapter: { name: 'houlsby', reduction: 16 } },
};

function(args={})
  local method = methods[std.get(args, 'method', 'full')];
  {
    seed: 0,
    model: { name: 'causal_lm', pretrained: 'distilbert/distilgpt2', adapter: method.adapter },
    data: {
      train: { name: 'table', path: e2e.train, prompt: '{mr} =', target: ' {ref}', max_length: 256 },
      val: self.train { path: e2e.dev, limit: 200 },
      test: self.train { path: e2e.test },
    },
    stages: [
      {
        id: 'train',
        max_steps: 150,
        batch_size: 16,
        optimizer: { name: 'adamw', lr: method.lr },
        lr_scheduler: { name: 'linear', warmup_steps: 10 },
        clip_grad: 1.0,
        eval_at_start: true,
        eval_every_n: 50,
        save_every_n: 50,
      },
      {
        id: 'test',
        name: 'evaluate',
        evaluators: [{
          name: 'generation',
          data: 'test',
          decoder: { name: 'greedy', max_new_tokens: 100 },
          metrics: [{ name: 'bleu', lowercase: true }, 'rouge', 'cider'],
        }],
      },
    ],
  }
