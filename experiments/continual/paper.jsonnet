// The published settings for the sequence of similar tasks, for a GPU. NOT YET RUN, so no result is claimed for it.
// The baselines: --config-args "{method: 'finetune'}", and the others of docs/continual.md.
//
// The published prompts and the 6,000 rows taken from E2E are not known, so these are our own.
// The three smaller RNNLG sets reach their published sizes with their rule-based utterances.
local e2e = import '../lib/e2e.libsonnet';
local rnnlg = import '../lib/rnnlg.libsonnet';
local continual = import 'fw_continual/continual.libsonnet';

local question = ' How would you say that?';
local acts(name, templates=true) = {
  name: name,
  question: question,
  train: { name: 'rnnlg', path: rnnlg[name].train, templates: templates },
  val: { name: 'rnnlg', path: rnnlg[name].valid },
  test: { name: 'rnnlg', path: rnnlg[name].test },
};
local records = {
  name: 'e2e',
  question: question,
  sample: 6000,
  train: { name: 'table', path: e2e.train, prompt: '{mr}', target: ' {ref}' },
  val: self.train { path: e2e.dev },
  test: self.train { path: e2e.test, limit: 2000 },
};

function(args={})
  // The library's defaults are the published ones. Warm-ups were counted in examples, 4 to a step.
  continual({
    model: { pretrained: 'openai-community/gpt2' },
    tasks: [records, acts('restaurant'), acts('hotel'), acts('tv'), acts('laptop', templates=false)],
    trainer: { lr_scheduler: { warmup_steps: 8 }, report_every_n: 100, eval_every_n: 2000, save_every_n: 1000 },
    decision: { lr_scheduler: { warmup_steps: 250 } },
  } + args) + { seed: 1 }
