// RNNLG's restaurants, WOZ and RNNLG's hotels in turn on distilgpt2, at a size for a CPU.
// The baselines: --config-args "{method: 'finetune'}", and the others of docs/continual.md.
local rnnlg = import '../lib/rnnlg.libsonnet';
local woz = import '../lib/woz.libsonnet';
local continual = import 'fw_continual/continual.libsonnet';

local acts(name) = {
  name: name,
  sample: 200,
  train: { name: 'rnnlg', path: rnnlg[name].train },
  test: { name: 'rnnlg', path: rnnlg[name].test, limit: 100 },
};
local states = {
  name: 'woz',
  sample: 200,
  train: { name: 'woz', path: woz.train },
  test: { name: 'woz', path: woz.test, limit: 25 },
  evaluator: { name: 'woz', decoder: { max_new_tokens: 30 } },
};

function(args={})
  local method = std.get(args, 'method', 'compositional');
  local rate = if method == 'compositional' || std.startsWith(method, 'adapter') then 3e-3 else 2e-4;
  continual({
    model: { pretrained: 'distilbert/distilgpt2', token_center: 'mean' },
    tasks: [acts('restaurant'), states, acts('hotel')],
    reuse_bias: 0.05,
    update: 'path',
    epochs: 2,
    decision_epochs: 2,
    trainer: { batch_size: 8, optimizer: { lr: rate }, lr_scheduler: { warmup_steps: 5 } },
    // In their 25 steps, the choices can then move as far as in the 4,500 of the published runs.
    decision: { param_groups: [{ name: 'choices', match: ['choices'], lr: 0.03 }] },
    evaluator: { decoder: { max_new_tokens: 50 } },
  } + args)
