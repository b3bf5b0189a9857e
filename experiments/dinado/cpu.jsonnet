// distilgpt2 on CommonGen, at a size for a CPU.
// The control: --config-args "{method: 'positives'}".
local commongen = import 'data.libsonnet';
local dinado = import 'fw_dinado/dinado.libsonnet';

function(args={})
  local control = std.get(args, 'method') == 'positives';
  dinado({
    model: { pretrained: 'distilbert/distilgpt2', prompt_prefix: '<|endoftext|> ' },
    oracle: 'concepts',
    data: {
      train: commongen.train,
      prompts: commongen.train { limit: 600, shuffle_seed: 0 },
      val: commongen.val,
    },
    trainer: { batch_size: 32, micro_batch_size: null, evaluators: [], save_every_n: 50, keep_last: 1 },
    finetune: { max_steps: 120, optimizer: { lr: 2e-4 }, lr_scheduler: { name: 'linear', warmup_steps: 10 } },
    sampler: { num_samples: 16, max_new_tokens: 40 },
    // docs/dinado.md says why these two differ from the published settings.
    class_on: 'prefixes',
    norm_input: 'steering',
    adapter: { name: 'lora', targets: ['h.[345].attn'] },
    steer: { max_steps: 600, batch_size: 16, report_every_n: 50, optimizer: { lr: 3e-3 }, lr_scheduler: { name: 'linear', warmup_steps: 10 } }
           + if control then {} else { param_groups: [{ name: 'norm', match: ['norm'], lr: 3e-5 }] },
    evaluator: { likelihood: true, decoder: { num_beams: 4, max_new_tokens: 40 } },
  } + args)
