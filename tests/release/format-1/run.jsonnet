// Made the run beside it, which stands for format version 1. Change neither.
{
  device: 'cpu',
  model: {
    name: 'causal_lm',
    config: { model_type: 'gpt2', n_layer: 1, n_embd: 4, n_head: 1, n_positions: 16, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0, initializer_range: 0.5 },
    adapter: { name: 'lora', rank: 1 },
  },
  data: {
    train: { name: 'table', path: 'rows.csv', prompt: '{word}<|sep|>', target: '{shouted}' },
    val: self.train { limit: 2 },
  },
  stages: [
    { id: 'tokens', name: 'add_tokens', tokens: ['<|sep|>'] },
    { max_steps: 2, batch_size: 3, optimizer: { lr: 0.1 }, report_every_n: 1, best: {} },
    { id: 'outputs', name: 'generate', data: 'val', decoder: { max_new_tokens: 2 } },
  ],
}
