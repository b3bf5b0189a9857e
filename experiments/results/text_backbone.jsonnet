// The copying backbone has learned to write answers, but no prompts, and it has never met many of the
// continual tasks' words. Adapters cannot mend that, since the output layer is frozen. So it goes on
// to read plain text, as a real pretrained model has: two other tasks' whole files, and the three
// tasks' prompts and targets apart from each other, which `make results` writes.
local e2e = import '../lib/e2e.libsonnet';
local rnnlg = import '../lib/rnnlg.libsonnet';
local common = import 'common.libsonnet';

local whole(path) = { name: 'text', path: path, format: 'text', document: 'file', max_length: 96 };

{
  model: { name: 'causal_lm', pretrained: common.copying_backbone },
  data: {
    train: { name: 'text', path: '../../runs/results/unpaired.txt' },
    acts: whole(rnnlg.tv.train),
    records: whole(e2e.train),
  },
  train: {
    max_steps: 700,
    batch_size: 32,
    data_scheduler: { name: 'mix', others: [{ data: key, batch_size: 3, weight: 0.5 } for key in ['acts', 'records']] },
    optimizer: { lr: 3e-3, betas: [0.9, 0.95] },
    lr_scheduler: { name: 'linear', warmup_steps: 20 },
    clip_grad: 1,
    report_every_n: 100,
    save_every_n: 200,
  },
}
