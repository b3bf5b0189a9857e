// DG-MAML on Spider, for a part of the training that experiments/meta/spider.jsonnet has.
// `no_inner_step` is the control: the same episodes, with an inner rate of 0.
local spider = import '../meta/spider.jsonnet';

function(args={})
  spider(args) {
    stages: [
      if each.id == 'train' then each { max_steps: 300, lr_scheduler+: { warmup_steps: 30 }, evaluators: ['loss'] }
      else each { evaluators: [{ name: 'spider', data: 'dev' }] }
      for each in super.stages
    ],
  }
