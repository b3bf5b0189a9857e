// Every built-in stage on a tiny fresh model and generated data. It needs no download.
local starter = '../../framework/fw/cli/starter/';
local steps = { max_steps: 6, batch_size: 5, report_every_n: 1, eval_every_n: 3, save_every_n: 2 };

{
  model: {
    name: 'causal_lm',
    config: { model_type: 'gpt2', n_layer: 2, n_embd: 32, n_head: 2, n_positions: 160 },
  },
  data: {
    train: {
      name: 'table',
      path: starter + 'train.csv',
      prompt: '{record} =',
      target: ' {forecast}',
      limit: 21,
    },
    val: self.train { path: starter + 'val.csv', limit: 7 },
  },
  stages: [
    steps { id: 'full', clip_grad: 1, lr_scheduler: { name: 'cosine', warmup_steps: 1 } },
    { id: 'tokens', name: 'add_tokens', tokens: [' degrees'] },
    { id: 'adapters', name: 'adapters', add: { used: 'lora', idle: 'houlsby' }, use: 'used' },
    {
      id: 'samples',
      name: 'generate',
      data: 'val',
      decoder: { name: 'sample', top_p: 0.9, num_samples: 2, max_new_tokens: 8 },
      batch_size: 4,
    },
    steps { id: 'adapt', data: 'samples', trainable: ['adapters', 'added_tokens'] },
    {
      id: 'test',
      name: 'evaluate',
      evaluators: ['loss', {
        name: 'generation',
        decoder: { name: 'beam', num_beams: 2, max_new_tokens: 8 },
        metrics: ['token_f1'],
        batch_size: 6,
      }],
    },
  ],
}
