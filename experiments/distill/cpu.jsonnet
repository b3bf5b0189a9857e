// A base model with LoRA imitates its instruction-tuned sibling, on a sample of Alpaca.
local teacher = 'HuggingFaceTB/SmolLM2-135M-Instruct';
local alpaca = { name: 'chat', path: (import '../lib/llama_factory.libsonnet').alpaca, shuffle_seed: 0 };

{
  model: { name: 'causal_lm', pretrained: 'HuggingFaceTB/SmolLM2-135M', tokenizer: teacher, adapter: 'lora' },
  data: { train: alpaca { skip: 32 }, val: alpaca { limit: 32 } },
  train: {
    objective: { name: 'distill', teacher: { name: 'causal_lm', pretrained: teacher } },
    max_steps: 30,
    batch_size: 4,
    optimizer: { lr: 1e-3 },
    lr_scheduler: { name: 'linear', warmup_steps: 3 },
    clip_grad: 1,
    eval_at_start: true,
  },
}
