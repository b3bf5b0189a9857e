// RNNLG's restaurants, WOZ and RNNLG's hotels in turn, on the text backbone.
// Every method makes eight passes over each task. The compositional one spends four of them on deciding.
local rnnlg = import '../lib/rnnlg.libsonnet';
local woz = import '../lib/woz.libsonnet';
local common = import 'common.libsonnet';
local continual = import 'fw_continual/continual.libsonnet';

local epochs = 8, decision_epochs = 4, examples = 400;
local rates = { compositional: 3e-3, adapter_cl: 8e-3, adapter_lamol: 8e-3, finetune: 5e-4 };

function(args={})
  local method = std.get(args, 'method', 'compositional');
  local acts(name) = {
    name: name,
    sample: examples,
    train: { name: 'rnnlg', path: rnnlg[name].train },
    test: { name: 'rnnlg', path: common.by_split(args, rnnlg[name].valid, rnnlg[name].test), limit: 200 },
  };
  local states = {
    name: 'woz',
    sample: examples,
    train: { name: 'woz', path: woz.train },
    test: { name: 'woz', path: common.by_split(args, woz.valid, woz.test), limit: 100 },
    evaluator: { name: 'woz', decoder: { max_new_tokens: 30 } },
  };
  continual({
    method: method,
    model: { pretrained: '../../runs/results/text_backbone-model', max_tasks: 3, token_std: 0.1 },
    adapter: { name: 'houlsby', reduction: 2 },
    tasks: [acts('restaurant') { epochs: epochs }, states, acts('hotel')],
    reuse_bias: 0.05,
    update: 'path',
    decision_epochs: decision_epochs,
    epochs: if method == 'compositional' then epochs - decision_epochs else epochs,
    trainer: {
      batch_size: 8,
      optimizer: { lr: common.rate(args, common.by_method(args, method, rates)) },
      lr_scheduler: { warmup_steps: 5 },
      report_every_n: 50,
      save_every_n: 500,
    },
    // In their 100 steps, the choices can then move at least as far as in the 4,500 of the published runs.
    decision: { param_groups: [{ name: 'choices', match: ['choices'], lr: 0.015 }] },
    evaluator: { decoder: { max_new_tokens: 50 }, metrics: [{ name: 'rouge', variants: ['rouge1', 'rouge2', 'rougeL'] }] },
  })
