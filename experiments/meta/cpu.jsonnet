// MAML with similar sentences as the outer batch (Conklin et al., 2021), at a size for a CPU.
// Its arguments are given as in --config-args "{task: 'cogs', method: 'supervised'}".
local cogs = import '../lib/cogs.libsonnet';
local scan = import '../lib/scan.libsonnet';
local by_method = import 'methods.libsonnet';

local tasks = {
  scan: {
    model: { name: 'parser', encoder: 'lstm', decoder: 'lstm', decoder_layers: 1, width: 128, copy: false },
    data: {
      reported: {
        train: { name: 'scan', path: scan.mcd1.train },
        generalisation: { name: 'scan', path: scan.mcd1.test },
      },
      // More than a third of MCD2's test commands are also MCD1's.
      tuning: {
        train: { name: 'scan', path: scan.mcd2.train, without: scan.mcd1.test },
        generalisation: { name: 'scan', path: scan.mcd2.test, without: scan.mcd1.test },
      },
    },
    lr: 1e-3,
    steps: 1000,
    batch_size: 64,
    episodes: 'edit_distance',
    evaluators: [{ name: 'generation', data: 'generalisation', metrics: ['exact_match'] }],
  },
  cogs: {
    model: { name: 'parser', width: 128, feed_forward: 256, copy: false },
    data: {
      local both = { train: { name: 'cogs', path: cogs.train }, generalisation: { name: 'cogs', path: cogs.gen_sample } },
      // Each half of the sample has all 21 cases.
      reported: both { generalisation+: { skip: 1050 }, test: { name: 'cogs', path: cogs.test } },
      tuning: both { generalisation+: { limit: 1050 }, test: { name: 'cogs', path: cogs.dev } },
    },
    lr: 6e-3,
    steps: 4000,
    batch_size: 32,
    episodes: { name: 'tree_kernel', kernel: 'pt', normalize: true, top_k: 1000, temperature: 4, uniform: 0.5 },
    evaluators: [{ name: 'cogs', data: key } for key in ['generalisation', 'test']],
  },
};

local defaults = {
  task: 'scan',  // or 'cogs'
  method: 'second_order',  // or 'supervised', 'no_inner_step' or 'first_order'
  seed: 0,
  lr: tasks[self.task].lr,
  inner_lr: 1e-3,  // as chosen for SCAN
  split: 'reported',  // or 'tuning', which holds no row that is reported
};

function(args={})
  local chosen = defaults + args, task = tasks[chosen.task];
  {
    seed: chosen.seed,
    model: task.model,
    data: task.data[chosen.split],
    stages: [
      { id: 'vocabulary', name: 'parser_vocabulary' },
      by_method(
        chosen.method,
        {
          id: 'train',
          max_steps: task.steps,
          objective: { name: 'likelihood', per: 'sequence' },
          optimizer: { name: 'adam', lr: chosen.lr, betas: [0.9, 0.98] },
          lr_scheduler: { name: 'linear', warmup_steps: 100 },
          report_every_n: 100,
          save_every_n: 500,
          keep_last: 1,
        },
        // A step sees as many examples either way. An episode's loss is the sum of two batches'.
        supervised={ batch_size: 2 * task.batch_size, clip_grad: 5 },
        meta={
          batch_size: task.batch_size,
          clip_grad: 10,
          meta_learner: { name: 'maml', inner_lr: chosen.inner_lr },
          data_scheduler: task.episodes,
        },
      ),
      { id: 'test', name: 'evaluate', evaluators: task.evaluators },
    ],
  }
