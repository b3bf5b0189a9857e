// MAML with similar sentences as the outer batch, on COGS, at a size for a CPU.
// The baselines: --config-args "{method: 'supervised'}", 'first_order' or 'no_inner_step'.
local cogs = import '../lib/cogs.libsonnet';
local by_method = import 'methods.libsonnet';

function(args={}) {
  seed: 0,
  model: { name: 'parser', width: 128, feed_forward: 256, dropout: 0 },
  data: {
    train: { name: 'cogs', path: cogs.train },
    val: { name: 'cogs', path: cogs.dev, limit: 500 },
    test: { name: 'cogs', path: cogs.test },
    gen_sample: { name: 'cogs', path: cogs.gen_sample },
  },
  stages: [
    { id: 'vocabulary', name: 'parser_vocabulary' },
    by_method(
      std.get(args, 'method', 'second_order'),
      {
        id: 'train',
        max_steps: 2000,
        batch_size: 32,
        objective: { name: 'likelihood', per: 'sequence' },
        optimizer: { name: 'adam', lr: 3e-3, betas: [0.9, 0.98] },
        lr_scheduler: { name: 'linear', warmup_steps: 100 },
        clip_grad: 10,
        evaluators: ['loss', { name: 'cogs', decoder: { max_new_tokens: 160 } }],
        report_every_n: 100,
        eval_every_n: 500,
        save_every_n: 500,
      },
      meta={
        meta_learner: { name: 'maml', inner_lr: 1e-3 },
        data_scheduler: { name: 'tree_kernel', kernel: 'pt', normalize: true, top_k: 1000, temperature: 4, uniform: 0.5 },
      },
    ),
    {
      id: 'test',
      name: 'evaluate',
      // The longest logical form in the generalisation sample has 419 tokens.
      evaluators: [
        { name: 'cogs', data: key, decoder: { max_new_tokens: 450 } }
        for key in ['test', 'gen_sample']
      ],
    },
  ],
}
