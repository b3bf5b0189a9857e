// distilgpt2 on Persona-Chat, at a size for a CPU. The actions are the keyword stand-in.
// The baseline, without rehearsal: --config-args "{rehearsal: 0}".
local files = import '../lib/personachat.libsonnet';
local persona = import 'fw_persona/persona.libsonnet';

function(args={})
  persona({
    model: { pretrained: 'distilbert/distilgpt2' },
    data: {
      train: { name: 'dialogues', path: files.train, also_second: true },
      val: { name: 'dialogues', path: files.valid, limit: 50 },
      shuffled: self.val { shuffle_personas: true },
      replies: self.val { limit: 15 },
      // Only the last few turns of each history, which is most of an action example's cost.
      actions: { name: 'stand_in_actions', path: files.train, max_length: 64 },
      requests: { name: 'stand_in_actions', path: files.valid, max_length: 48, requests: 220 },
    },
    trainer: { optimizer: { lr: 2e-4 }, lr_scheduler: { warmup_steps: 5 }, save_every_n: 30, keep_last: 1 },
    persona: { max_steps: 90, batch_size: 4 },
    action: { max_steps: 60, batch_size: 2 },
    action_batch_size: 16,
    decoder: { max_new_tokens: 24 },
  } + args)
