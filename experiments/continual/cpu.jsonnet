// RNNLG's restaurants, WOZ and RNNLG's hotels in turn on distilgpt2, as docs/results.md reports it.
//   --config-args "{method: 'finetune'}"    any method of docs/continual.md; its other options pass too
//   --config-args "{replay_from: 'store'}"  if a method forgets, this tells bad samples from bad sharing
// `rate` is the learning rate, `examples` the size of each task, and `first_epochs` the restaurants' passes.
// `split: 'val'` scores the validation files, and `gate: true` stops once the first replay samples are written.
local rnnlg = import '../lib/rnnlg.libsonnet';
local woz = import '../lib/woz.libsonnet';
local continual = import 'fw_continual/continual.libsonnet';
local helpers = (import 'fw/pipeline.libsonnet')('continual/cpu.jsonnet');

local slots = {
  restaurant: 'address|area|count|food|goodformeal|kidsallowed|name|near|phone|postcode|price|pricerange|type',
  hotel: 'acceptscreditcards|address|area|count|dogsallowed|hasinternet|name|near|phone|postcode|pricerange|type',
};
// A known act, with known slots that may have a value each: inform(name='metro hotel';area=soma).
local valid_act(domain) =
  local slot = "(%s)(=('[^'=;]+'|\\w+))?" % slots[domain];
  '(inform(_count|_no_match|_only_match)?|(good)?bye|\\?(request|reqmore|select|confirm))\\((%s(;%s)*)?\\)' % [slot, slot];

function(args={})
  local method = std.get(args, 'method', 'compositional');
  local has_adapters = method == 'compositional' || std.startsWith(method, 'adapter');
  local rate = if method == 'adapter_cl' then 3e-3 else if has_adapters || method == 'finetune' then 1e-3 else 1e-4;
  local defaults = { seed: 0, rate: rate, examples: 1000, first_epochs: null, split: 'test', gate: false };
  local options = defaults + args;
  local tuning = helpers.one_of('split', options.split, ['val', 'test']) == 'val';
  local held_out = if tuning then 'valid' else 'test';

  local acts(name) = {
    name: name,
    sample: options.examples,
    prompt_pattern: valid_act(name),
    train: { name: 'rnnlg', path: rnnlg[name].train },
    // Most of the held-out acts are in the training file too.
    test: { name: 'unseen', data: { name: 'rnnlg', path: rnnlg[name][held_out] }, seen: $.train, limit: if tuning then 100 else 200 },
  };
  local turns(split) = { name: 'woz', path: woz[split] };
  local states = {
    name: 'woz',
    sample: options.examples,
    // The scores need whole dialogues, so here it is the training turns that give way.
    train: { name: 'unseen', data: turns('train'), seen: { name: 'concat', parts: [turns('valid'), turns('test')] } },
    test: turns(held_out) { limit: if tuning then 50 else 100 },
    evaluator: { name: 'woz', decoder: { max_new_tokens: 30 } },
  };
  local experiment = continual({
    model: { pretrained: 'distilbert/distilgpt2', token_center: 'mean' },
    tasks: [acts('restaurant') + { [if options.first_epochs != null then 'epochs']: options.first_epochs }, states]
           + helpers.when(!options.gate, acts('hotel')),
    epochs: 4,
    decision_epochs: 3,
    warmup_epochs: 1,
    reuse_bias: 0.05,
    update: 'path',
    trainer: { batch_size: 8, optimizer: { lr: options.rate }, lr_scheduler: { warmup_steps: 10 }, report_every_n: 25, save_every_n: 250 },
    // Under Adam, noise moves a logit by about rate * sqrt(steps). This keeps that below reuse_bias.
    decision: { param_groups: [{ name: 'choices', match: ['choices'], lr: 0.002 }] },
    evaluator: { decoder: { max_new_tokens: 60 } },
  } + { [key]: args[key] for key in std.objectFields(args) if !(key in defaults) });

  // These have no effect on a first task. With one value, the adapter methods share its stages.
  local alike = if has_adapters then { restaurant_begin: { reuse_bias: 0 }, restaurant_learn: { update: 'all' } } else {};
  local left_out = if options.gate then ['woz_learn', 'woz_score'] else [];
  experiment {
    seed: options.seed,
    stages: [each + std.get(alike, each.id, {}) for each in super.stages if !std.member(left_out, each.id)],
  }
