// DG-MAML on a tiny fresh parser and generated commands, whose domains are rooms. It needs no download.
// The baselines: --config-args "{method: 'supervised'}", or 'first_order'.
local by_method = import 'methods.libsonnet';

function(args={}) {
  model: { name: 'parser', width: 16, heads: 2, encoder_layers: 1, decoder_layers: 1 },
  data: {
    train: { name: 'table', path: 'commands.tsv', prompt: '{command}', target: '{form}', domain: '{room}' },
    val: self.train { limit: 7 },
  },
  stages: [
    { id: 'vocabulary', name: 'parser_vocabulary' },
    by_method(
      std.get(args, 'method', 'second_order'),
      {
        max_steps: 6,
        batch_size: 4,
        optimizer: { name: 'adamw', lr: 1e-2 },
        clip_grad: 1,
        report_every_n: 1,
        eval_every_n: 3,
        save_every_n: 2,
      },
      meta={
        meta_learner: { name: 'maml', inner_lr: 0.05, learn_inner_lr: true },
        data_scheduler: { name: 'domain', outer_batches: 2 },
        episodes_per_step: 3,
      },
    ),
    {
      id: 'test',
      name: 'evaluate',
      evaluators: [{
        name: 'generation',
        decoder: { name: 'beam', num_beams: 2, max_new_tokens: 16 },
        metrics: ['exact_match', 'token_f1'],
      }],
    },
  ],
}
