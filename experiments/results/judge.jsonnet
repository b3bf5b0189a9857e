// The masked model that judges the samples in gan.jsonnet. No generator ever trains against it.
local piano = import '../lib/piano.libsonnet';

{
  model: { name: 'masked_lm', vocabulary: 310, layers: 2, width: 96, heads: 4, feed_forward: 192, positions: 32, dropout: 0, init_std: 0.04, sinusoidal_init: true },
  data: {
    train: { name: 'midi', path: piano.train, augment: true },
    val: { name: 'midi', path: piano.valid },
  },
  train: {
    max_steps: 2500,
    batch_size: 64,
    data_scheduler: { name: 'masked_blocks', length: 32 },
    optimizer: { name: 'adamw', lr: 2e-3, weight_decay: 0 },
    lr_scheduler: { name: 'cosine', warmup_steps: 50, min_lr: 1e-3 },
    clip_grad: 1,
    report_every_n: 100,
    eval_every_n: null,
    save_every_n: 500,
  },
}
