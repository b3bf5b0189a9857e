// The SQL parser on Spider with a tiny BERT, at a size for a CPU, then exact set match on the development set.
// DG-MAML is the default. The baselines: --config-args "{method: 'supervised'}", 'first_order' or 'no_inner_step'.
local spider = import '../lib/spider.libsonnet';
local by_method = import 'methods.libsonnet';

local bert = 'google/bert_uncased_L-2_H-128_A-2';
// Settings are chosen on these training databases, since the development set serves as the test.
local held_out = ['college_3', 'film_rank', 'gymnast', 'inn_1', 'movie_1', 'ship_1', 'train_station'];
local train = { name: 'spider', path: spider.train, tables: spider.tables, question: 'SpiderQuestion' };

function(args={}) {
  seed: 0,
  model: { name: 'sql_parser', pretrained: bert },
  data: {
    train: train { without: held_out, max_columns: 200 },
    val: train { only: held_out },
    dev: { name: 'spider', path: spider.dev, tables: spider.tables },
  },
  stages: [
    by_method(
      std.get(args, 'method', 'second_order'),
      {
        id: 'train',
        max_steps: 3000,
        objective: { name: 'likelihood', per: 'sequence' },
        optimizer: { name: 'adamw', lr: 2e-3, betas: [0.9, 0.98] },
        lr_scheduler: { name: 'linear', warmup_steps: 100 },
        clip_grad: 10,
        param_groups: [{
          name: 'bert',
          match: ['bert'],
          lr: 3e-4,
          weight_decay: 0,
          lr_scheduler: { name: 'linear', warmup_steps: 200 },
          clip_grad: 10,
        }],
        evaluators: ['loss', 'spider'],
        report_every_n: 100,
        eval_every_n: 1000,
        save_every_n: 500,
      },
      // A step sees 24 examples either way.
      supervised={ batch_size: 24 },
      meta={
        batch_size: 4,
        episodes_per_step: 2,
        meta_learner: { name: 'maml', inner_lr: 1e-3, adapt: ['!bert'] },
        data_scheduler: { name: 'domain', outer_batches: 2, similarity: { pretrained: bert } },
      },
    ),
    {
      id: 'test',
      name: 'evaluate',
      evaluators: [{ name: 'spider', data: 'dev', decoder: { name: 'beam', num_beams: 3 } }],
    },
  ],
}
