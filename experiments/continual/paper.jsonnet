// The published settings, for a GPU. NOT YET RUN, so no result is claimed for it.
//   --config-args "{order: 'dissimilar'}"  E2E, hotels, WOZ and restaurants; the default
//   --config-args "{order: 'similar'}"     E2E and the four sets of RNNLG
// The published dissimilar order also has WikiSQL, after E2E. fw has no reader for it.
// The baselines: --config-args "{method: 'finetune'}", and the others of docs/continual.md.
//
// The published prompts and the 6,000 rows taken from E2E are not known, so these are our own.
// The three smaller RNNLG sets reach their published sizes with their rule-based utterances.
local e2e = import '../lib/e2e.libsonnet';
local rnnlg = import '../lib/rnnlg.libsonnet';
local woz = import '../lib/woz.libsonnet';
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
local states = {
  name: 'woz',
  question: ' What does the user want?',
  train: { name: 'woz', path: woz.train },
  val: { name: 'woz', path: woz.valid },
  test: { name: 'woz', path: woz.test },
  evaluator: 'woz',
};
local orders = {
  similar: { tasks: [records, acts('restaurant'), acts('hotel'), acts('tv'), acts('laptop', templates=false)] },
  dissimilar: { tasks: [records, acts('hotel'), states, acts('restaurant')], reuse_bias: 0.05, update: 'path', epochs: 12 },
};

function(args={})
  local order = std.get(args, 'order', 'dissimilar');
  assert order in orders : "order must be 'similar' or 'dissimilar'.";
  // The library's defaults are the published ones. Warm-ups were counted in examples, 4 to a step.
  continual({
    model: { pretrained: 'openai-community/gpt2' },
    trainer: { lr_scheduler: { warmup_steps: 8 }, report_every_n: 100, eval_every_n: 2000, save_every_n: 1000 },
    decision: { lr_scheduler: { warmup_steps: 250 } },
  } + orders[order] + { [key]: args[key] for key in std.objectFields(args) if key != 'order' }) + { seed: 1 }
