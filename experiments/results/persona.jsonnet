// Rehearsal against the same training in sequence, on the backbone. The actions are the keyword stand-in.
// Both methods take the same number of persona batches and of action batches. `sequential` takes
// all its persona batches first, and `rehearsal` keeps some to mix with the actions.
local files = import '../lib/personachat.libsonnet';
local common = import 'common.libsonnet';
local persona = import 'fw_persona/persona.libsonnet';

local persona_steps = 600, action_steps = 150;

function(args={})
  local method = common.by_method(args, 'rehearsal', {
    rehearsal: { weight: 1, steps: persona_steps - action_steps, rate: 3e-3 },
    sequential: { weight: 0, steps: persona_steps, rate: 3e-3 },
  });
  local rate = common.rate(args, method.rate);
  local held_out = { path: files.valid } + common.by_split(args, { limit: 100 }, { skip: 100, limit: 200 });
  persona({
    model: { pretrained: common.backbone },
    data: {
      train: { name: 'dialogues', path: files.train, also_second: true },
      val: held_out { name: 'dialogues' },
      replies: self.val { limit: 30 },
      // Only the last few turns of each history, which is most of an action example's cost.
      actions: { name: 'stand_in_actions', path: files.train, max_length: 64 },
      requests: held_out { name: 'stand_in_actions', max_length: 48, requests: 440 },
    },
    rehearsal: method.weight,
    trainer: { batch_size: 4, lr_scheduler: { warmup_steps: 10 }, report_every_n: 50, keep_last: 1 },
    persona: { max_steps: method.steps, optimizer: { lr: 3e-3 } },
    action: { max_steps: action_steps, optimizer: { lr: rate } },
    rates: { control: 10 * rate },
    action_batch_size: 16,
    decoder: { max_new_tokens: 24 },
  }) { stages: [each for each in super.stages if each.id != 'before'] }
