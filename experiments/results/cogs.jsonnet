// MAML on COGS, with outer batches chosen by the paper's tree kernel.
// `no_inner_step` is the control: the same episodes, with an inner rate of 0.
local cogs = import '../meta/cpu.jsonnet';

function(args={})
  cogs(args) {
    model+: { width: 64, heads: 2, feed_forward: 128 },
    data+: { test+: { limit: 500 } },
    stages: [
      if each.id == 'train' then each { max_steps: 1000, batch_size: 24, optimizer+: { lr: 5e-3 }, evaluators: ['loss'] } else each
      for each in super.stages
    ],
  }
