// LoRA on a small chat model, with a sample of Alpaca.
local alpaca = { name: 'chat', path: (import '../lib/llama_factory.libsonnet').alpaca, shuffle_seed: 0 };

{
  model: { name: 'causal_lm', pretrained: 'HuggingFaceTB/SmolLM2-135M-Instruct', adapter: 'lora' },
  data: {
    train: alpaca { skip: 50 },
    val: alpaca { limit: 50 },
  },
  train: {
    max_steps: 60,
    batch_size: 4,
    optimizer: { lr: 5e-4 },
    lr_scheduler: { name: 'linear', warmup_steps: 5 },
    clip_grad: 1,
    eval_at_start: true,
  },
}
