// LoRA on Qwen2.5-7B, on one GPU. docs/memory.md has its estimate.
local e2e = import '../lib/e2e.libsonnet';

{
  model: { name: 'causal_lm', pretrained: 'Qwen/Qwen2.5-7B', adapter: { name: 'lora', rank: 16 } },
  data: {
    train: { name: 'table', path: e2e.train, prompt: '{mr} =', target: ' {ref}', max_length: 512 },
    val: self.train { path: e2e.dev, limit: 200 },
  },
  train: {
    epochs: 1,
    batch_size: 32,
    micro_batch_size: 8,
    activation_checkpointing: true,
    optimizer: { name: 'adamw', lr: 2e-4 },
    lr_scheduler: { name: 'cosine', warmup_steps: 20 },
    clip_grad: 1.0,
  },
}
