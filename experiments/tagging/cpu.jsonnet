// Entity tagging on Universal NER. It trains on the published dev file, less 200 sentences.
local uner = import '../lib/uner.libsonnet';
local conll = { name: 'conll', word_column: 1, tag_column: 2 };

{
  model: { name: 'tagger', pretrained: 'distilbert/distilbert-base-uncased' },
  data: {
    train: conll { path: uner.dev, shuffle_seed: 0, skip: 200 },
    val: conll { path: uner.dev, shuffle_seed: 0, limit: 200 },
    test: conll { path: uner.test },
  },
  stages: [
    {
      epochs: 3, batch_size: 16, clip_grad: 1, eval_every_n: 'epoch', save_every_n: 'epoch',
      optimizer: { lr: 1e-4 },
      lr_scheduler: { name: 'linear', warmup_steps: 30 },
    },
    { id: 'test', name: 'evaluate', evaluators: [{ name: 'classification', data: 'test' }] },
  ],
}
