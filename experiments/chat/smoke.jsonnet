// A tiny fresh model that is given a chat template, on generated conversations. It needs no download.
{
  model: {
    name: 'causal_lm',
    config: { model_type: 'gpt2', n_layer: 2, n_embd: 32, n_head: 2, n_positions: 128 },
    chat_template: 'chatml.jinja',
  },
  data: {
    train: { name: 'chat', path: 'conversations.jsonl', skip: 2 },
    val: { name: 'chat', path: 'conversations.jsonl', limit: 2 },
  },
  train: {
    max_steps: 6,
    batch_size: 5,
    report_every_n: 1,
    eval_every_n: 3,
    save_every_n: 2,
    evaluators: ['loss', { name: 'generation', decoder: { max_new_tokens: 4 }, metrics: ['token_f1'] }],
  },
}
