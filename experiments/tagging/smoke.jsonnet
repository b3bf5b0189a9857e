// A tiny fresh tagger on generated sentences. It needs no download.
{
  model: {
    name: 'tagger',
    config: { model_type: 'bert', num_hidden_layers: 2, hidden_size: 32, num_attention_heads: 2, intermediate_size: 48, initializer_range: 0.2 },
  },
  data: {
    train: { name: 'conll', path: 'sentences.iob2', skip: 5 },
    val: { name: 'conll', path: 'sentences.iob2', limit: 5 },
  },
  train: { max_steps: 6, batch_size: 5, optimizer: { lr: 3e-3 }, report_every_n: 1, eval_every_n: 3, save_every_n: 2 },
}
