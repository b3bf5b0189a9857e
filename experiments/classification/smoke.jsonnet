// A tiny fresh classifier on generated commands, in full and then with LoRA. It needs no download.
local steps = { max_steps: 6, batch_size: 5, optimizer: { lr: 3e-3 }, report_every_n: 1, eval_every_n: 3, save_every_n: 2 };

{
  model: {
    name: 'classifier',
    config: { model_type: 'bert', num_hidden_layers: 2, hidden_size: 32, num_attention_heads: 2, intermediate_size: 48, initializer_range: 0.2 },
  },
  data: {
    train: { name: 'table', path: '../few_shot/train.tsv', prompt: '{text}', label: '{intent}' },
    val: self.train { shuffle_seed: 0, limit: 7 },
  },
  stages: [
    steps { id: 'full', clip_grad: 1, best: { metric: 'val/loss' } },
    { id: 'adapters', name: 'adapters', add: { default: 'lora' } },
    steps { id: 'lora', max_steps: 3 },
  ],
}
