// A tiny fresh student imitates a tiny fresh teacher on its own samples. It needs no download.
local rows = { name: 'table', path: '../dpo/pairs.jsonl', prompt: '{prompt}', target: '{chosen}' };
local gpt2 = { model_type: 'gpt2', n_layer: 1, n_embd: 32, n_head: 2, n_positions: 64 };

{
  model: { name: 'causal_lm', config: gpt2 },
  data: { train: rows { skip: 3 }, val: rows { limit: 3 } },
  train: {
    objective: {
      name: 'distill',
      // Larger initial weights give it opinions to imitate.
      teacher: { name: 'causal_lm', config: gpt2 { n_layer: 2, initializer_range: 0.2 } },
      kl: 'reverse',
      decoder: { name: 'sample', max_new_tokens: 4 },
    },
    optimizer: { lr: 0.01 },
    max_steps: 4,
    batch_size: 5,
    report_every_n: 1,
    eval_every_n: 2,
    save_every_n: 2,
  },
}
