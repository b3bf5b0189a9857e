// Teaches distilgpt2 to turn a weather record into a sentence.
// train.csv and val.csv are generated from templates. Put your own table in their place.
{
  seed: 0,
  model: { name: 'causal_lm', pretrained: 'distilbert/distilgpt2' },
  data: {
    // {record} and {forecast} are columns. The loss covers the target only.
    train: { name: 'table', path: 'train.csv', prompt: '{record} =', target: ' {forecast}' },
    val: self.train { path: 'val.csv' },
  },
  train: {
    max_steps: 40,
    batch_size: 8,
    optimizer: { name: 'adamw', lr: 3e-4 },
    lr_scheduler: { name: 'linear', warmup_steps: 4 },
    clip_grad: 1.0,
    eval_at_start: true,
    eval_every_n: 20,
    save_every_n: 20,
  },
}
