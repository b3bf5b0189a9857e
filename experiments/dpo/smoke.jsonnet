// DPO with LoRA on a tiny fresh model and generated pairs. It needs no download.
local pairs = { name: 'preferences', path: 'pairs.jsonl' };

{
  model: {
    name: 'causal_lm',
    config: { model_type: 'gpt2', n_layer: 2, n_embd: 32, n_head: 2, n_positions: 64 },
    adapter: 'lora',
  },
  data: { train: pairs { skip: 3 }, val: pairs { limit: 3 } },
  train: {
    objective: { name: 'dpo', beta: 0.5 },
    optimizer: { lr: 0.01 },
    max_steps: 4,
    batch_size: 5,
    report_every_n: 1,
    eval_every_n: 2,
    save_every_n: 2,
  },
}
