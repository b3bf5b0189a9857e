// GRPO teaches a tiny fresh model to write letters. It needs no download.
local prompts = { name: 'table', path: '../dpo/pairs.jsonl', prompt: '{prompt}' };

{
  model: {
    name: 'causal_lm',
    config: { model_type: 'gpt2', n_layer: 2, n_embd: 32, n_head: 2, n_positions: 64 },
  },
  data: { train: prompts { skip: 3 }, val: prompts { limit: 3 } },
  train: {
    algorithm: {
      name: 'grpo',
      reward: { name: 'regex', pattern: '[a-z]' },
      group_size: 4,
      decoder: { max_new_tokens: 4 },
      beta: 0.05,
      updates: 2,
    },
    optimizer: { lr: 0.003 },
    max_steps: 4,
    batch_size: 3,
    report_every_n: 1,
    eval_every_n: 2,
    save_every_n: 2,
  },
}
