// distilgpt2 on the E2E restaurant descriptions, at a size for a CPU.
local e2e = import '../lib/e2e.libsonnet';

{
  seed: 0,
  model: { name: 'causal_lm', pretrained: 'distilbert/distilgpt2' },
  data: {
    train: { name: 'table', path: e2e.train, prompt: '{mr} =', target: ' {ref}', max_length: 256 },
    val: self.train { path: e2e.dev, limit: 200 },
  },
  train: {
    max_steps: 150,
    batch_size: 16,
    optimizer: { name: 'adamw', lr: 3e-4 },
    lr_scheduler: { name: 'linear', warmup_steps: 10 },
    clip_grad: 1.0,
    eval_at_start: true,
    eval_every_n: 50,
    save_every_n: 50,
  },
}
