// MAML on 3-way 2-shot episodes, with a tiny fresh classifier and generated commands. It needs no download.
{
  model: {
    name: 'classifier',
    config: { model_type: 'bert', num_hidden_layers: 2, hidden_size: 32, num_attention_heads: 2, intermediate_size: 48, initializer_range: 0.2 },
  },
  data: {
    train: { name: 'table', path: 'train.tsv', prompt: '{text}', label: '{intent}' },
    val: self.train { path: 'val.tsv' },
  },
  train: {
    name: 'meta_trainer',
    meta_learner: { name: 'maml', inner_lr: 0.01, inner_steps: 2, learn_inner_lr: true, inner_weight: 0 },
    data_scheduler: { name: 'few_shot', ways: 3, shots: 2, queries: 2 },
    episodes_per_step: 2,
    evaluators: [{ name: 'few_shot', episodes: 3 }],
    max_steps: 6,
    optimizer: { lr: 3e-3 },
    report_every_n: 1,
    eval_every_n: 3,
    save_every_n: 2,
  },
}
