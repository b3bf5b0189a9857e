// DG-MAML on a tiny fresh SQL parser and generated questions. It needs no download.
local questions = { name: 'spider', path: 'questions.json', tables: 'tables.json' };

{
  model: { name: 'sql_parser', width: 16, heads: 2, relation_layers: 1, decoder_layers: 1 },
  data: { train: questions { without: ['league'] }, val: questions { only: ['league'] } },
  train: {
    name: 'meta_trainer',
    meta_learner: { name: 'maml', inner_lr: 0.05 },
    data_scheduler: 'domain',
    episodes_per_step: 2,
    max_steps: 4,
    batch_size: 3,
    optimizer: { lr: 1e-2 },
    clip_grad: 1,
    evaluators: ['loss', { name: 'spider', decoder: { name: 'beam', num_beams: 2, max_new_tokens: 12 } }],
    report_every_n: 1,
    eval_every_n: 2,
    save_every_n: 2,
  },
}
