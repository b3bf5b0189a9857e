// Teaches distilgpt2, through a LoRA adapter, to turn a weather record into a sentence.
// train.csv and val.csv are generated from templates. Put your own table in their place.
local show(id) = {
  id: id,
  name: 'generate',
  data: 'shown',
  decoder: { name: 'greedy', max_new_tokens: 30 },
};

{
  seed: 0,
  model: {
    name: 'causal_lm',
    pretrained: 'distilbert/distilgpt2',
    adapter: { name: 'lora', rank: 8 },  // remove this line to train every weight
  },
  data: {
    // {record} and {forecast} are columns. The loss covers the target only.
    train: { name: 'table', path: 'train.csv', prompt: '{record} =', target: ' {forecast}' },
    val: self.train { path: 'val.csv' },
    shown: self.val { limit: 3 },
  },
  stages: [
    show('before'),
    {
      id: 'train',
      max_steps: 80,
      batch_size: 8,
      optimizer: { name: 'adamw', lr: 4e-3 },  // about 3e-4 without an adapter
      lr_scheduler: { name: 'linear', warmup_steps: 4 },
      clip_grad: 1.0,
      eval_at_start: true,
      eval_every_n: 20,
      save_every_n: 20,
    },
    show('after'),
  ],
}
